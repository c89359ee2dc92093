// The last steps of a sum, where the shares of warps or of thread blocks meet. warp.cuh has the first ones.
//
// The order of the additions is fixed, so the same inputs give the same bits.
#pragma once

#include "common/array.cuh"
#include "common/warp.cuh"

// sum + share(0) + ... + share(Count - 1), from left to right. T may be a number, an `Array` or a `Fragment`.
template <int Count, class T, class F>
__device__ __forceinline__ T ordered_sum(T sum, F share) {
  repeat<Count>([&](int k) { sum += share(k); });
  return sum;
}

// Gives all threads what the first lane of each of the thread block's `Warps` has.
// All must call it together, and pass a barrier before they call it again. The same holds for the two sums below.
template <int Warps, class T>
__device__ __forceinline__ const T* share_among_warps(const T& share) {
  __shared__ T shares[Warps];
  if (threadIdx.x % kWarpSize == 0) shares[threadIdx.x / kWarpSize] = share;
  __syncthreads();
  return shares;
}

// The sum of those, for the first thread alone.
template <int Warps, class T>
__device__ __forceinline__ T sum_over_warps(T share) {
  const T* const shares = share_among_warps<Warps>(share);
  if constexpr (Warps == kWarpSize) {  // five shuffles take less time than 31 additions in a row
    share = group_sum<kWarpSize>(shares[threadIdx.x % kWarpSize]);
  } else if (threadIdx.x == 0) {
    share = ordered_sum<Warps - 1>(share, [&](int warp) { return shares[warp + 1]; });
  }
  return share;
}

// The sum of a number from each thread, for all of them.
template <int Warps, class T>
__device__ __forceinline__ T block_sum(T x) {
  const T* const shares = share_among_warps<Warps>(group_sum<kWarpSize>(x));
  return ordered_sum<Warps>(T{}, [&](int warp) { return shares[warp]; });
}
