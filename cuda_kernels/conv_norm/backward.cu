// A pass over a stage's input and its output's gradient. With n = (x - mean) * rstd, and dz for the gradient of the
// affine's result, it can sum dz, dz * n and dx for each channel, and it can write
//
//   dx = scale * dz - rstd * (mean(weight * dz) + n * mean(weight * dz * n)).
//
// Those means are over a group, and only there if the statistics come from x. Then an earlier pass has to sum them.
//
// A fourth sum is the slope's gradient. The first pass over a stage also writes the residual's.
#include "conv_norm/operands.cuh"
#include "conv_norm/sliding.cuh"
#include "conv_norm/sums.cuh"

// For each cell, the gradient of its pooled pixel, or those of the frames that reach it.
__device__ __forceinline__ auto load_grads(const Worker& worker, Span tile, const Array<Cell, kAhead>& cells,
                                           const ImageTensor<Output>& grad, const Choice* choices) {
  if constexpr (kSlides) {
    return array<kAhead>([&](int i) { return Reaching<Output>::load(worker, cells[i], grad.data, choices); });
  } else if constexpr (kTurns) {
    return grad.load(worker, tile);
  } else {
    return array<kAhead>([&](int i) { return worker.load(grad.data, cells[i].pooled_pixel, cells[i].pooled); });
  }
}

template <class Grad, class Skips>
__device__ __forceinline__ Gradients pull_back(const Channel& channel, const Grad& grad, const Skips& skips, int j) {
  if constexpr (kSame<Grad, Reaching<Output>>) {
    return channel.pull_back_activation([&](int k) { return grad(k, j); });
  } else {
    return channel.pull_back(grad[j], [&](int k) { return skips[k][j]; });
  }
}

// `totals` has the two sums for each group, and `per_element` is the reciprocal of its number of elements.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_backward(const Grid grid, const ImageTensor<Input> x, const StageNorm norm, const OperandTensors operands,
                       const ImageTensor<Output> grad, const Pitched<Skip> grad_skip, const Choice* choices,
                       const float2* totals, const double per_element, const ImageTensor<Input> grad_x,
                       Residual* grad_residual, const Partials<kCount> partials) {
  const Worker worker(grid, kWrites ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  const auto own_totals = array<kPack>([&](int j) {
    const int channel = worker.first_channel + min(worker.slot() + j, worker.channels - 1);
    return kCorrects ? totals[norm.group(worker.segment, channel)] : float2{};
  });
  const auto slopes = operands.slopes(worker);
  const auto affines = load_affines(worker, norm);
  Floats<kPack> constant, factor;
  repeat<kPack>([&](int j) {
    constant[j] = own_totals[j].x * float(per_element) * affines[j].rstd;
    factor[j] = own_totals[j].y * float(per_element) * affines[j].rstd * affines[j].rstd;
  });

  Floats<kPack> sums[4] = {};
  worker.each_tile<!kWrites>([&](Span tile) {
    const auto cells = worker.cells(tile);
    const auto windows = x.windows<kTurnsInput>(worker, tile, cells);
    const auto residuals = operands.residuals(worker, tile, cells);
    Array<Array<Pixel<Skip>, kWindow>, kAhead> skips = {};
    if constexpr (kSkips) skips = worker.load(grad_skip, cells);
    const auto grads = load_grads(worker, tile, cells, grad, choices);
    TileValues turned_dx = {};
    repeat<kAhead>([&](int i) {
      const Cell& cell = cells[i];
      if (!cell.valid) return;
      Floats<kPack> dx[kWindow], dresidual;
      repeat<kPack>([&](int j) {
        const Channel channel(cell, affines[j], windows[i], j, {residuals[i][0][j], slopes[j]});
        const Gradients found = pull_back(channel, grads[i], skips[i], j);
        const Floats<kWindow>& dz = found.z;
        dresidual[j] = found.operands.residual;
        sums[3][j] += found.operands.slope;
        repeat<kWindow>([&](int k) {
          const float centred = channel.x[k] - affines[j].mean;
          dx[k][j] = affines[j].scale * dz[k] - (kCorrects ? fmaf(factor[j], centred, constant[j]) : 0.0f);
          if (!kSums || !cell.has(k)) return;
          sums[0][j] += dz[k];
          sums[1][j] += dz[k] * centred;
          if (kWrites) sums[2][j] += dx[k][j];
        });
      });
      if constexpr (kResidual && !kCorrects) worker.store(grad_residual, cell.pixel, dresidual);
      turned_dx[i] = dx[0];
      repeat<kWindow>([&](int k) {
        if (kWrites && !kTurnsResult && cell.has(k)) worker.store(grad_x.data, worker.pixel(cell, k), dx[k]);
      });
    });
    if constexpr (kTurnsResult) grad_x.store(worker, tile, turned_dx);
  });

  if constexpr (kSums) {
    repeat<kPack>([&](int j) { sums[1][j] *= affines[j].rstd; });
    sum_over_rows<kCount>(worker, [&](int k, int j) { return sums[k][j]; }, [&](int k, int slot, double sum) {
      partials.at(worker.segment, worker.first_channel + slot, worker.part)[k] = sum;
    });
  }
}
