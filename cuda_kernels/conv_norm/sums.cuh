// Sums for each channel. A thread sums in float, and from there on all is in double and in a fixed order.
#pragma once

#include "conv_norm/cells.cuh"
#include "conv_norm/partials.cuh"

// Calls sink(k, slot, sum) once for each of `Count` sums and each channel of the chunk. value(k, j) is a thread's part.
template <int Count, class Value, class Sink>
__device__ __forceinline__ void sum_over_rows(const Worker& worker, Value value, Sink sink) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ double sums[kWarps][Count][kChunk];
  repeat<Count, kPack>([&](int k, int j) {
    const double sum = group_sum<kWarpSize, kLanes>(double(value(k, j)));
    if (lane() < kLanes) sums[threadIdx.x / kWarpSize][k][worker.slot() + j] = sum;
  });
  __syncthreads();
  for (int i = threadIdx.x; i < Count * kChunk; i += kThreads) {
    const double sum = ordered_sum<kWarps>(0.0, [&](int warp) { return sums[warp][i / kChunk][i % kChunk]; });
    if (i % kChunk < worker.channels) sink(i / kChunk, i % kChunk, sum);
  }
}

// The sums of x and of x^2. A thread measures from the first x that it sees, so that a large mean costs no digits.
struct Moments {
  Floats<kPack> origin = {}, first = {}, second = {};
  int count = 0;

  template <class X>
  __device__ void add(const X& x) {
    repeat<kPack>([&](int j) {
      if (count == 0) origin[j] = x[j];
      const float distance = x[j] - origin[j];
      first[j] += distance;
      second[j] = fmaf(distance, distance, second[j]);
    });
    ++count;
  }

  __device__ double operator()(int k, int j) const {
    const double start = origin[j], sum = count * start + first[j];
    return k == 0 ? sum : second[j] + start * (sum + first[j]);
  }
};
