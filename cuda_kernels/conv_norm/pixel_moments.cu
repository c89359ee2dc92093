// Joins the moments that the warps of pixel_tail.cuh have found of each image.
// `parts` is [sample, part, 2 channels + 1], and `moments` gets each sample's means and then its variances.
#include "common/reduce.cuh"

#include "config.h"

// A thread block takes one channel of one sample.
extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    conv_norm_pixel_moments(const float* parts, const i64 count, const i64 channels, const double scale,
                            float* moments) {
  const i64 sample = blockIdx.x / channels, channel = blockIdx.x % channels, width = 2 * channels + 1;
  const float* const first = parts + sample * count * width;
  const double origin = first[channel];
  double sum = 0, squares = 0;
  for (i64 part = threadIdx.x; part < count; part += kWarps * kWarpSize) {
    const float* const row = first + part * width;
    const double distance = row[channel] - origin, pixels = row[2 * channels];
    sum += pixels * distance;
    squares += row[channels + channel] + pixels * distance * distance;
  }
  const double shift = block_sum<kWarps>(sum) * scale;
  __syncthreads();
  const double variance = block_sum<kWarps>(squares) * scale - shift * shift;
  if (threadIdx.x != 0) return;
  moments[2 * sample * channels + channel] = origin + shift;
  moments[(2 * sample + 1) * channels + channel] = variance;
}
