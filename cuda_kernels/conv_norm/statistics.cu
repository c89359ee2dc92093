// Makes a mean and a variance of the partial moments, with one warp for each group of each segment.
#include "conv_norm/norm.cuh"
#include "conv_norm/partials.cuh"

// `pixels` are those of one segment.
extern "C" __global__ void conv_norm_statistics(const Partials<2> partials, const Norm norm, const i64 pixels,
                                                float* unbiased_variance) {
  const i64 group = warp_in_grid(), size = norm.group_size.value;
  if (group * size >= partials.segments * partials.channels) return;
  const i64 first_channel = group * size % partials.channels;

  // The moments are those of x without the bias. Each part has its share of the terms that the bias adds.
  const double share = double(pixels) / partials.parts;
  const Pair sums = partials.sum(group * size, size, 1, [&](int i, const double* moments) {
    const double bias = norm.bias.get(first_channel + i, 0.0f);
    return Pair{moments[0] + share * bias, moments[1] + bias * (2.0 * moments[0] + share * bias)};
  });
  if (lane() > 0) return;
  const double count = pixels * size;
  const Statistics statistics(sums[0], sums[1], 1.0 / count);
  norm.mean.set(group, statistics.mean);
  norm.variance.set(group, statistics.variance);
  if (unbiased_variance) unbiased_variance[group] = statistics.variance * (count / (count - 1.0));
}
