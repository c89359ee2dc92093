// y = x / sqrt(mean(x^2) + eps) * gain, for contiguous rows of kWidth values. A block of 128 threads takes one row.
// config.h has kWidth and the types T and G.
#include "common/warp.cuh"
#include "config.h"

constexpr int kThreads = 128, kWarps = kThreads / kWarpSize;

extern "C" __global__ void __launch_bounds__(kThreads)
    rms_norm(T* __restrict__ y, const T* __restrict__ x, const G* __restrict__ gain, double eps) {
  const i64 row = i64(blockIdx.x) * kWidth;
  float squares = 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < kWidth; i += kThreads) squares += float(x[row + i]) * float(x[row + i]);

  __shared__ float of_warps[kWarps];
  squares = group_sum<kWarpSize>(squares);
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = squares;
  __syncthreads();
  const float scale = rsqrtf(group_sum<kWarps>(of_warps[threadIdx.x % kWarps]) / kWidth + float(eps));

  // The second read of the row comes from the cache.
#pragma unroll 8
  for (int i = threadIdx.x; i < kWidth; i += kThreads) y[row + i] = T(float(x[row + i]) * scale * float(gain[i]));
}
