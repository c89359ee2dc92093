// Sums across the lanes of a warp, in a fixed order. All 32 lanes must make each call together.
#pragma once

#include "common/types.cuh"

constexpr unsigned kAllLanes = 0xffffffff;

// The sum over each group of `Lanes` neighbouring lanes, given to all of them.
// With `From` above one, only lanes that are a multiple of `From` apart are added.
template <int Lanes, int From = 1, class T>
__device__ __forceinline__ T group_sum(T x) {
#pragma unroll
  for (int offset = From; offset < Lanes; offset *= 2) x += __shfl_xor_sync(kAllLanes, x, offset);
  return x;
}

// Adds the values of two lanes `offset` apart. The lower lane gets the first half of the sums and
// the upper lane the second, which takes half the shuffles of giving everything to both.
template <int N>
__device__ __forceinline__ Floats<N / 2> split_sums(const Floats<N>& x, int offset) {
  const bool upper = threadIdx.x & offset;
  Floats<N / 2> sums;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float low = x[i], high = x[i + N / 2];
    sums[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, offset);
  }
  return sums;
}

// N sums at once over each group of `Lanes` lanes: lane l gets sum l % N. N is a power of two up to `Lanes`.
template <int Lanes, int N, int Total = N>
__device__ __forceinline__ float group_sums(const Floats<N>& x) {
  if constexpr (N == 1) {
    return group_sum<Lanes, Total>(x[0]);
  } else {
    return group_sums<Lanes, N / 2, Total>(split_sums(x, N / 2));
  }
}

// Sums each of N values over the lanes that are a multiple of `Stride` apart.
// One of those lanes calls `sink(i, sum)` for each i.
template <int Stride, int Offset = kWarpSize / 2, int N, class Sink>
__device__ __forceinline__ void scatter_sums(Floats<N> x, Sink sink, int first = 0, bool owner = true) {
  const bool upper = threadIdx.x & Offset;
  if constexpr (Offset < Stride) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (owner) sink(first + i, x[i]);
    }
  } else if constexpr (N % 2 == 0) {
    scatter_sums<Stride, Offset / 2>(split_sums(x, Offset), sink, upper ? first + N / 2 : first, owner);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] += __shfl_xor_sync(kAllLanes, x[i], Offset);
    scatter_sums<Stride, Offset / 2>(x, sink, first, owner && !upper);
  }
}
