// Joins what the warps of pixel_tail.cuh have summed of each image. `parts` is [sample, part, channel].
//
// With `kMoments`, a part is as `Moments` writes it, and `totals` gets each sample's means and then its variances.
#include "common/reduce.cuh"

#include "config.h"

// A thread block takes `kChunk` neighbouring channels of one sample, so that it reads whole sectors.
extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    conv_norm_pixel_totals(const float* parts, const i64 count, const i64 channels, const double scale,
                           Output* totals) {
  const i64 chunks = (channels + kChunk - 1) / kChunk, sample = blockIdx.x / chunks;
  const i64 own = blockIdx.x % chunks * kChunk + threadIdx.x % kChunk, channel = min(own, channels - 1);
  const i64 width = kMoments ? 2 * channels + 1 : channels;

  const auto scaled_sum = [&](auto term) {
    __shared__ double shares[kWarps][kChunk];
    double sum = 0;
#pragma unroll 4
    for (i64 part = threadIdx.x / kChunk; part < count; part += kWarps * kWarpSize / kChunk) {
      sum += term(parts + (sample * count + part) * width);
    }
    sum = group_sum<kWarpSize, kChunk>(sum);
    if (threadIdx.x % kWarpSize < kChunk) shares[threadIdx.x / kWarpSize][threadIdx.x % kChunk] = sum;
    __syncthreads();
    return scale * ordered_sum<kWarps>(0.0, [&](int warp) { return shares[warp][threadIdx.x % kChunk]; });
  };
  const auto write = [&](i64 row, double total) {
    if (threadIdx.x < kChunk && own < channels) totals[row * channels + channel] = Output(float(total));
  };

  if constexpr (kMoments) {
    const double mean = scaled_sum([&](const float* row) { return double(row[2 * channels]) * row[channel]; });
    write(2 * sample, mean);
    __syncthreads();  // the last shares may still be read
    write(2 * sample + 1, scaled_sum([&](const float* row) {
      return row[channels + channel] + row[2 * channels] * (row[channel] - mean) * (row[channel] - mean);
    }));
  } else {
    write(sample, scaled_sum([&](const float* row) { return row[channel]; }));
  }
}
