// A job for large products on Hopper. A thread block's tile is a block of rows for each warp, and N blocks wide.
//
// Each warp reads and casts its own rows of the left factor. The warps share that work for the right one, which waits
// in one of two buffers in shared memory. While the tensor cores take `Batch` blocks of terms, the warps fill the other
// buffer and ask for the next batch.
#pragma once

#include "linear/jobs.cuh"
#include "linear/warpgroup.cuh"

template <Side, class T>
__device__ __forceinline__ Array<Plane, 1> planes(const Block<T>& x) {
  return {{{{{x.words[0][0], x.words[0][1]}, {x.words[1][0], x.words[1][1]}}}}};
}

template <Side>
__device__ __forceinline__ Array<Plane, 2> planes(const Block<float>& x) {
  Array<Plane, 2> halves;
  repeat<2, 4>([&](int h, int i) { halves[i / 2].words[h][i % 2] = __float_as_uint(x(h, i)); });
  return halves;
}

template <Side side>
__device__ __forceinline__ Array<Plane, 2> planes(const Block<Tf32>& x) {
  return planes<side>(x.scaled);
}

// Each factor's low part meets the other's high one.
template <Side side>
__device__ __forceinline__ Array<Plane, 4> planes(const Block<Split<__nv_bfloat16>>& x) {
  const Plane low = planes<side>(x.low)[0], short_high = planes<side>(x.short_high)[0];
  const auto high = planes<side>(x.high);
  return {{side == Side::kLeft ? low : short_high, side == Side::kLeft ? short_high : low, high[0], high[1]}};
}

// `Instructions::multiply(plane, c, a, b, adds)` starts c = a b^T, or c += a b^T, in the type of that plane.
// Its operands are N blocks of registers, and so patterns/linear/wide.py has to write it.
template <class Precision, int N, int Batch, class Instructions>
struct WideJob {
  static constexpr int kPlanes = sizeof(planes<Side::kLeft>(Block<Precision>{})) / sizeof(Plane);
  static constexpr int kPerWarp = ceil_div(N * Batch, kJobWarps);
  static constexpr int kEpilogueAhead = 5;

  int row, first_column, split, splits;
  Tile<float, 1, N> sums = {};

  __device__ WideJob(unsigned block, unsigned across, unsigned splits)
      : row(block / splits / across * kJobWarps + warp()),
        first_column(block / splits % across * N),
        split(block % splits),
        splits(splits) {}

  // Adds a b^T.
  template <class A, class B>
  __device__ void multiply_add(const A& a, const B& b) {
    const int depth = (*a.columns + kBlock - 1) / kBlock, stride = splits * Batch;
    const auto request_left = [&](int k) { return array<Batch>([&](int i) { return a.request(row, k + i); }); };
    const auto request_right = [&](int k) {
      return array<kPerWarp>([&](int i) { return b.request(first_column + index(i) / Batch, k + index(i) % Batch); });
    };
    auto left = request_left(split * Batch);
    auto right = request_right(split * Batch);
    stage(right);
    right = request_right(split * Batch + stride);
#pragma unroll 1
    for (int k = split * Batch; k < depth; k += stride) {
      auto factors = array<Batch>([&](int i) { return planes<Side::kLeft>(convert<Precision>(left[i].get())); });
      left = request_left(k + stride);
      __syncthreads();

      // The tensor cores round their sums toward zero, so for all of float32 each batch starts from nothing.
      Tile<float, 1, N> product;
      auto& target = kIsSplit<Precision> ? product : sums;
      repeat<Batch, kPlanes>([&](int i, int p) { pin(factors[i][p]); });
      repeat<kPlanes, Batch>([&](int p, int i) {
        if (i == 0 && p % 2 == 0) begin_products();  // again where the type changes
        const bool adds = !kIsSplit<Precision> || p + i > 0;
        Instructions::multiply(p, target, factors[i][p], describe_planes(place(i, p, 0)), adds);
      });
      end_products();

      buffer ^= 1;
      stage(right);
      right = request_right(k + 2 * stride);
      await_products();
      repeat<N>([&](int n) { pin(target.at[0][n]); });
      if (kIsSplit<Precision>) sums += product;
    }
  }

  // For each block of the sum, calls prepare(m, n), which asks for operands, and later what that gives with the block.
  template <int First = 0, class F>
  __device__ void finish(F prepare) const {
    constexpr int kEnd = First + kEpilogueAhead < N ? First + kEpilogueAhead : N;
    finish_together<First, kEnd>(prepare);
    if constexpr (kEnd < N) finish<kEnd>(prepare);
  }

 private:
  int buffer = 0;

  __device__ static int warp() { return threadIdx.x / kWarpSize % kJobWarps; }
  __device__ static int index(int i) { return (i * kJobWarps + warp()) % (N * Batch); }

  __device__ unsigned* place(int k, int plane, int n) const {
    const int planes_before = ((buffer * Batch + k) * kPlanes + plane) * N + n;
    return reinterpret_cast<unsigned*>(shared_memory() + planes_before * kPlaneBytes);
  }

  template <class Requests>
  __device__ void stage(const Requests& requests) const {
    repeat<kPerWarp>([&](int i) {
      if (i * kJobWarps + warp() >= N * Batch) return;
      const auto x = planes<Side::kRight>(convert<Precision>(requests[i].get()));
      repeat<kPlanes>([&](int p) {
        unsigned* const words = place(index(i) % Batch, p, index(i) / Batch) + lane();
        repeat<2, 2>([&](int h, int j) { words[(2 * h + j) * kWarpSize] = x[p].words[h][j]; });
      });
    });
    publish_to_products();  // here, since it also waits for the loads that are on their way
  }

  template <int First, int End, class F>
  __device__ void finish_together(F prepare) const {
    const auto epilogue = prepare(row, first_column + End - 1);
    if constexpr (First + 1 < End) finish_together<First, End - 1>(prepare);
    epilogue(Array<Block<float>, 1>{{sums.at[0][End - 1]}});
  }
};
