// A maximum, a minimum or a logsumexp of values that some threads hold between them. Each may be taken in parts.
#pragma once

#include "common/columns.cuh"
#include "common/reduce.cuh"

struct LogSumExp;

// each(f) calls f with each of the thread's own values. All `Threads` get the result, and must call this together.
// They are neighbouring lanes, or the whole thread block.
template <class Op, int Threads, class Each>
__device__ __forceinline__ float fold(Each each) {
  if constexpr (kSame<Op, LogSumExp>) {
    const float most = fold<Max, Threads>(each), shift = isinf(most) ? 0 : most;
    return logf(fold<Sum, Threads>([&](auto f) { each([&](float x) { f(expf(x - shift)); }); })) + shift;
  } else {
    float total = Op::neutral();
    each([&](float x) { total = Op::of(total, x); });
#pragma unroll
    for (int offset = 1; offset < Threads && offset < kWarpSize; offset *= 2) {
      total = Op::of(total, __shfl_xor_sync(kAllLanes, total, offset));
    }
    if constexpr (Threads > kWarpSize) {
      __syncthreads();  // the last shares may still be read
      const float* const shares = share_among_warps<Threads / kWarpSize>(total);
      total = Op::neutral();
      repeat<Threads / kWarpSize>([&](int warp) { total = Op::of(total, shares[warp]); });
    }
    return total;
  }
}
