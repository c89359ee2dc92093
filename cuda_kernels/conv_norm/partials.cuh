// The sums that thread blocks leave for a small kernel to finish.
#pragma once

#include "common/block.cuh"

// The sum over the lanes that are a multiple of `From` apart.
template <int From = 1>
__device__ __forceinline__ double warp_sum(double x) {
#pragma unroll
  for (int offset = From; offset < kWarpSize; offset *= 2) x += __shfl_xor_sync(kAllLanes, x, offset);
  return x;
}

// [segments][channels][parts][Count]
template <int Count>
struct Partials {
  double* data;
  i64 segments, channels, parts;

  __device__ double* at(i64 segment, i64 channel, i64 part) const {
    return data + ((segment * channels + channel) * parts + part) * Count;
  }

  // A warp's sums of term(i, partial) over the parts of `count` channels, `stride` apart, which i counts.
  // Here the channels of one segment follow those of the one before.
  template <class F>
  __device__ auto sum(i64 channel, unsigned count, i64 stride, F term) const {
    decltype(term(0, data)) sums = {};
    constexpr int kSums = sizeof(sums) / sizeof(double);
#pragma unroll 4
    for (unsigned n = lane(); n < count * unsigned(parts); n += kWarpSize) {
      const unsigned i = n / unsigned(parts);
      const auto terms = term(i, at(0, channel + i * stride, n - i * unsigned(parts)));
      repeat<kSums>([&](int k) { sums[k] += terms[k]; });
    }
    return array<kSums>([&](int k) { return warp_sum(sums[k]); });
  }
};

using Pair = Array<double, 2>;

__device__ __forceinline__ i64 warp_in_grid() { return (i64(blockIdx.x) * blockDim.x + threadIdx.x) / kWarpSize; }
