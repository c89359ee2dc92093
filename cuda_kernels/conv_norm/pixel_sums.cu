// Adds up what the warps of pixel_tail.cuh have summed of each image. `parts` is [sample, part, channel].
#include "common/reduce.cuh"

#include "config.h"

// A thread block takes one channel of one sample.
extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    conv_norm_pixel_sums(const float* parts, const i64 count, const i64 channels, const double scale, Output* sums) {
  const float* const first = parts + blockIdx.x / channels * count * channels + blockIdx.x % channels;
  double sum = 0;
  for (i64 part = threadIdx.x; part < count; part += kWarps * kWarpSize) sum += first[part * channels];
  sum = block_sum<kWarps>(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = Output(float(sum * scale));
}
