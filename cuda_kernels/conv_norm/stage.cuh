// One stage of a chain: after(pool(before((x - mean) * scale + shift))), and its derivative.
//
// config.h has the two activations. With `kMonotone`, `before` never falls, so a window's largest result comes from its
// largest x, or from its smallest if the scale is negative.
#pragma once

#include "conv_norm/cells.cuh"

// Those of the thread's channels. All threads must call it, and only once.
__device__ __forceinline__ Array<Affine, kPack> load_affines(const Worker& worker, const StageNorm& norm) {
  __shared__ Affine slab[kSlab];
  if (threadIdx.x < kSlab) {
    const int channel = worker.first_channel + min(int(threadIdx.x), worker.channels - 1);
    const i64 group = norm.group(worker.segment, channel);
    const float mean = norm.mean.get(group, 0.0f), variance = norm.variance.get(group, 0.0f);
    slab[threadIdx.x] = norm.normalising(norm.parameters(channel), mean, variance);
  }
  __syncthreads();
  return array<kPack>([&](int j) { return slab[worker.slot() + j]; });
}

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
  Floats<kWindow> x;

  template <class T>
  __device__ Channel(const Cell& cell, const Affine& affine, const Window<T>& window, int j)
      : cell(cell), affine(affine) {
    repeat<kWindow>([&](int k) { x[k] = window[k][j]; });
  }

  // The x that a monotone stage picks. With a scale of zero, that is the first, unless another one makes a NaN.
  __device__ Largest extreme() const {
    const float sign = float(affine.scale > 0.0f) - float(affine.scale < 0.0f);
    const auto [index, value] = find_largest(cell, [&](int k) { return sign * x[k]; });
    return {index, sign ? sign * value : x[0] + value};
  }

  __device__ float result() const { return after()({pool().value})[0]; }

  // The gradients of the affine's results.
  __device__ Floats<kWindow> pull_back(float grad) const {
    const Largest pooled = pool();
    grad = cell.pooled ? after_vjp()({pooled.value, grad})[0] : 0.0f;
    const auto through = [](float z, float its_grad) { return before_vjp()({z, its_grad})[0]; };
    Floats<kWindow> grads;
    if constexpr (kMonotone) {
      // The slope is finite, so the other elements get zero, or whatever the activation makes of that at NaN.
      const float chosen = through(affine(extreme().value), grad), at_nan = through(nanf(""), 0.0f);
      repeat<kWindow>([&](int k) { grads[k] = k == pooled.index ? chosen : isnan(x[k]) ? at_nan : 0.0f; });
    } else {
      repeat<kWindow>([&](int k) {
        grads[k] = through(affine(x[k]), kAverages ? share(grad) : k == pooled.index ? grad : 0.0f);
      });
    }
    return grads;
  }

 private:
  __device__ float activate(float value) const { return before()({affine(value)})[0]; }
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
