// Makes a mean and a variance of the partial moments, with one team for each group of each segment.
#include "conv_norm/norm.cuh"
#include "conv_norm/partials.cuh"

#include "config.h"

// `pixels` are those of one segment. The running statistics may be absent.
extern "C" __global__ void __launch_bounds__(kFinishingWarps* kWarpSize)
    conv_norm_statistics(const Partials<2> partials, const StageNorm norm, const i64 long_sums, const i64 pixels,
                         const Strided<RunningMean, 1> running_mean, const Strided<RunningVariance, 1> running_variance,
                         const double momentum) {
  const Team team(blockIdx.x, long_sums);
  const i64 group = team.index, size = norm.group_size.value;
  if (group * size >= partials.segments * partials.channels) return;
  const i64 segment = group * size / partials.channels, first_channel = group * size % partials.channels;
  const float old_mean = running_mean.get(group, 0.0f), old_variance = running_variance.get(group, 0.0f);

  // The moments are those of x without the input bias. Each part has its share of the terms that this adds.
  const double share = double(pixels) / partials.parts, count = pixels * size;
  const Pair sums = partials.sum(team, group * size, size, 1, [&](int i, const double* moments) {
    const double bias = norm.input_bias_of(segment, first_channel + i);
    return Pair{moments[0] + share * bias, moments[1] + bias * (2.0 * moments[0] + share * bias)};
  });
  if (team.member > 0) return;
  const Statistics statistics(sums[0], sums[1], 1.0 / count);
  norm.mean.set(group, statistics.mean);
  norm.variance.set(group, statistics.variance);
  if constexpr (!kSame<RunningMean, void>) {
    const double unbiased = statistics.variance * (count / (count - 1.0));
    running_mean.set(group, (1.0 - momentum) * old_mean + momentum * statistics.mean);
    running_variance.set(group, (1.0 - momentum) * old_variance + momentum * unbiased);
  }
}
