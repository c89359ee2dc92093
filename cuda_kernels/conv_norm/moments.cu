// The first pass of a norm: sums x and x^2 for each channel.
//
// A monotone stage also leaves each window's extreme, so that the second pass has only those to read.
#include "conv_norm/stage.cuh"
#include "conv_norm/image_tensor.cuh"
#include "conv_norm/sums.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_moments(const Grid grid, const ImageTensor<Input> x, const StageNorm norm, Input* extremes,
                      const Partials<2> partials) {
  const Worker worker(grid, gridDim.x - 1 - blockIdx.x);
  Array<Affine, kPack> affines;
  if constexpr (kMonotone) affines = load_affines(worker, norm);

  Moments moments;
  worker.each_tile<true>([&](Span tile) {
    const auto cells = worker.cells(tile);
    const auto windows = x.windows<kTurnsInput>(worker, tile, cells);
    repeat<kAhead>([&](int i) {
      if (!cells[i].valid) return;
      repeat<kWindow>([&](int k) {
        if (cells[i].has(k)) moments.add(windows[i][k]);
      });
      if (kMonotone && cells[i].pooled) {
        Floats<kPack> values;
        repeat<kPack>([&](int j) { values[j] = Channel(cells[i], affines[j], windows[i], j).extreme().value; });
        worker.store(extremes, cells[i].pooled_pixel, values);
      }
    });
  });
  sum_over_rows<2>(worker, moments, [&](int k, int slot, double sum) {
    double* const partial = partials.at(worker.segment, worker.first_channel + slot, kAtomic ? 0 : worker.part) + k;
    if constexpr (kAtomic) {
      atomicAdd(partial, sum);
    } else {
      *partial = sum;
    }
  });
}
