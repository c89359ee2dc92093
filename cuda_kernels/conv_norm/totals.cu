// Finishes the sums of a backward pass. The first thread blocks each have a channel, and write its parameters'
// gradients. The others have one team for each group of each segment and write `totals`, or with
// `kBiasBySample` one for each channel of each segment, and write the input bias's gradient.
#include "conv_norm/norm.cuh"
#include "conv_norm/partials.cuh"

#include "config.h"

extern "C" __global__ void __launch_bounds__(kFinishingWarps* kWarpSize)
    conv_norm_totals(const Partials<kCount> partials, const StageNorm norm, const i64 long_sums,
                     const Strided<GradInputBias, 1> grad_input_bias, const Strided<GradWeight, 1> grad_weight,
                     const Strided<GradBias, 1> grad_bias, const Strided<GradSlope, 1> grad_slope, float2* totals) {
  if (const unsigned channel = blockIdx.x; channel < partials.channels) {
    const Team team(channel, true);
    const auto sums = partials.sum(team, channel, partials.segments, partials.channels, [](int, const double* sum) {
      return array<kCount>([&](int k) { return sum[k]; });
    });
    if (team.member > 0) return;
    grad_bias.set(channel, sums[0]);
    grad_weight.set(channel, sums[1]);
    if constexpr (!kSame<GradSlope, void>) grad_slope.set(channel, sums[kCount - 1]);
    // A pass that sums the totals has no dx. Under a batch norm, that sums to zero wherever the others are finite.
    if (!kBiasBySample) grad_input_bias.set(channel, totals ? 0.0 * (sums[0] + sums[1]) : sums[2]);
    return;
  }
  const Team team(blockIdx.x - partials.channels, long_sums);
  if constexpr (kBiasBySample) {
    if (team.index >= partials.segments * partials.channels) return;
    const auto of_dx = [](int, const double* sum) { return Array<double, 1>{{sum[2]}}; };
    const auto sum = partials.sum(team, team.index, 1, 1, of_dx);
    if (team.member == 0) grad_input_bias.set(team.index, sum[0]);
  } else {
    const i64 group = team.index, size = norm.group_size.value;
    if (group * size >= partials.segments * partials.channels) return;
    const i64 first_channel = group * size % partials.channels;
    const Pair sums = partials.sum(team, group * size, size, 1, [&](int i, const double* sum) {
      const double weight = norm.weight.get(first_channel + i, 1.0f);
      return Pair{weight * sum[0], weight * sum[1]};
    });
    if (team.member == 0) totals[group] = make_float2(sums[0], sums[1]);
  }
}
