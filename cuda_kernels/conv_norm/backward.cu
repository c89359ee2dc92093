// A pass over a stage's input and its output's gradient. With n = (x - mean) * rstd, and dz for the gradient of the
// affine's result, it can sum dz, dz * n and dx for each channel, and it can write
//
//   dx = scale * dz - rstd * (mean(weight * dz) + n * mean(weight * dz * n)).
//
// Those means are over a group, and only there if the statistics come from x. Then an earlier pass has to sum them.
#include "conv_norm/stage.cuh"
#include "conv_norm/strided.cuh"
#include "conv_norm/sums.cuh"

// `totals` has the two sums for each group, and `per_element` is the reciprocal of its number of elements.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_backward(const Grid grid, const Input* x, const StageNorm norm, const Strided<Output> grad,
                       const float2* totals, const double per_element, Input* grad_x, const Partials<3> partials) {
  const Worker worker(grid, kWrites ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const auto own_totals = array<kPack>([&](int j) {
    const int channel = worker.first_channel + min(worker.slot() + j, worker.channels - 1);
    return kCorrects ? totals[norm.group(worker.segment, channel)] : float2{};
  });
  const auto affines = load_affines(worker, norm);
  Floats<kPack> constant, slope;
  repeat<kPack>([&](int j) {
    constant[j] = own_totals[j].x * float(per_element) * affines[j].rstd;
    slope[j] = own_totals[j].y * float(per_element) * affines[j].rstd * affines[j].rstd;
  });

  Floats<kPack> sums[3] = {};
  worker.each_tile<!kWrites>([&](Span tile) {
    const auto cells = worker.cells(tile);
    const auto windows = worker.load(x, cells);
    const auto grads = [&] {
      if constexpr (kTurns) {
        return grad.load(worker, tile);
      } else {
        return array<kAhead>([&](int i) { return worker.load(grad.data, cells[i].pooled_pixel, cells[i].pooled); });
      }
    }();
    repeat<kAhead>([&](int i) {
      const Cell& cell = cells[i];
      if (!cell.valid) return;
      Floats<kPack> dx[kWindow];
      repeat<kPack>([&](int j) {
        const Channel channel(cell, affines[j], windows[i], j);
        const Floats<kWindow> dz = channel.pull_back(grads[i][j]);
        repeat<kWindow>([&](int k) {
          const float centred = channel.x[k] - affines[j].mean;
          dx[k][j] = affines[j].scale * dz[k] - (kCorrects ? fmaf(slope[j], centred, constant[j]) : 0.0f);
          if (!kSums || !cell.has(k)) return;
          sums[0][j] += dz[k];
          sums[1][j] += dz[k] * centred;
          if (kWrites) sums[2][j] += dx[k][j];
        });
      });
      repeat<kWindow>([&](int k) {
        if (kWrites && cell.has(k)) worker.store(grad_x, worker.pixel(cell, k), dx[k]);
      });
    });
  });

  if constexpr (kSums) {
    repeat<kPack>([&](int j) { sums[1][j] *= affines[j].rstd; });
    sum_over_rows<3>(worker, [&](int k, int j) { return sums[k][j]; }, [&](int k, int slot, double sum) {
      partials.at(worker.segment, worker.first_channel + slot, worker.part)[k] = sum;
    });
  }
}
