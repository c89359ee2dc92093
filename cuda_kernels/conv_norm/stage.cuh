// One stage of a chain: after(pool(before((x - mean) * scale + shift, residual, slope))), and its derivative.
//
// config.h has the two activations. With `kMonotone`, `before` never falls, so a window's largest result comes from its
// largest x, or from its smallest if the scale is negative.
#pragma once

#include "conv_norm/cells.cuh"

// That of a channel of the chunk, or of the last one.
__device__ __forceinline__ Affine affine_of(const Worker& worker, const StageNorm& norm, int slot) {
  const int channel = worker.first_channel + min(slot, worker.channels - 1);
  const i64 group = norm.group(worker.segment, channel);
  const float mean = norm.mean.get(group, 0.0f), variance = norm.variance.get(group, 0.0f);
  return norm.normalising(norm.parameters(worker.segment, channel), mean, variance);
}

// Those of the thread's channels. All threads must call it, and only once.
__device__ __forceinline__ Array<Affine, kPack> load_affines(const Worker& worker, const StageNorm& norm) {
  __shared__ Affine chunk[kChunk];
  if (threadIdx.x < kChunk) chunk[threadIdx.x] = affine_of(worker, norm, threadIdx.x);
  __syncthreads();
  return array<kPack>([&](int j) { return chunk[worker.slot() + j]; });
}

// What `before` may read beside the norm's result. A stage with a residual has no pool.
struct Operands {
  float residual, slope;
};

// Those of the affine's results, and of the operands.
struct Gradients {
  Floats<kWindow> z;
  Operands operands;
};

struct Largest {
  int index;
  float value;
};

// As in PyTorch, the first of equal values wins, and so does NaN.
template <class F>
__device__ __forceinline__ Largest find_largest(const Cell& cell, F value) {
  Largest best = {0, value(0)};
  repeat<kWindow - 1>([&](int i) {
    const float x = value(i + 1);
    if (cell.has(i + 1) && (x > best.value || isnan(x))) best = {i + 1, x};
  });
  return best;
}

// One channel of a cell.
struct Channel {
  const Cell& cell;
  const Affine& affine;
  Operands operands;
  Floats<kWindow> x;

  template <class Window>
  __device__ Channel(const Cell& cell, const Affine& affine, const Window& window, int j, Operands operands = {})
      : cell(cell), affine(affine), operands(operands) {
    repeat<kWindow>([&](int k) { x[k] = window[k][j]; });
  }

  // The x that a monotone stage picks. With a scale of zero, that is the first, unless another one makes a NaN.
  // The value is found apart from the index, which only a backward pass needs.
  __device__ Largest extreme() const {
    const float sign = float(affine.scale > 0.0f) - float(affine.scale < 0.0f);
    float value = sign * x[0];
    repeat<kWindow - 1>([&](int i) { value = cell.has(i + 1) ? max_or_nan(value, sign * x[i + 1]) : value; });
    return {find_largest(cell, [&](int k) { return sign * x[k]; }).index, sign ? sign * value : x[0] + value};
  }

  __device__ float result() const { return after()({pool().value})[0]; }

  __device__ float activate(float value) const {
    return before()({affine(value), operands.residual, operands.slope})[0];
  }

  // From the gradient of the stage's result. With `kSkips`, skip(k) is one more for a result of `before`.
  template <class F>
  __device__ Gradients pull_back(float grad, F skip) const {
    const Largest pooled = pool();
    grad = cell.pooled ? after_vjp()({pooled.value, grad})[0] : 0.0f;
    if constexpr (kMonotone) {
      // The slope is finite, so the other elements get zero, or whatever the activation makes of that at NaN.
      const float chosen = through(affine(extreme().value), grad)[0], at_nan = through(nanf(""), 0.0f)[0];
      Gradients grads = {};
      repeat<kWindow>([&](int k) { grads.z[k] = k == pooled.index ? chosen : isnan(x[k]) ? at_nan : 0.0f; });
      return grads;
    } else {
      return pull_back_activation([&](int k) {
        const float own = kAverages ? share(grad) : k == pooled.index ? grad : 0.0f;
        return kSkips ? own + skip(k) : own;
      });
    }
  }

  // From the gradients grad(k) of the results of `before`.
  template <class F>
  __device__ Gradients pull_back_activation(F grad) const {
    Gradients grads = {};
    repeat<kWindow>([&](int k) {
      const auto own = through(affine(x[k]), grad(k));
      grads.z[k] = own[0];
      grads.operands.residual = own[1];
      if (cell.has(k)) grads.operands.slope += own[2];
    });
    return grads;
  }

 private:
  __device__ Floats<4> through(float z, float grad) const {
    return before_vjp()({z, operands.residual, operands.slope, grad});
  }

  __device__ float share(float value) const { return value * (1.0f / cell.count()); }

  __device__ Largest pool() const {
    if constexpr (kMonotone) {
      const auto [index, value] = extreme();
      return {index, activate(value)};
    } else if constexpr (kAverages) {
      float sum = 0.0f;
      repeat<kWindow>([&](int k) { sum += cell.has(k) ? activate(x[k]) : 0.0f; });
      return {0, share(sum)};
    } else {
      return find_largest(cell, [&](int k) { return activate(x[k]); });
    }
  }
};
