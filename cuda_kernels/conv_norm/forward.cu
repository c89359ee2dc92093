// Applies a stage whose statistics are known.
#include "conv_norm/stage.cuh"
#include "conv_norm/strided.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_forward(const Grid grid, const Input* x, const StageNorm norm, const Strided<Output> output) {
  const Worker worker(grid);
  const auto affines = load_affines(worker, norm);
  worker.each_tile([&](Span tile) {
    const auto cells = worker.cells(tile);
    const auto windows = worker.load(x, cells);
    TileValues values = {};
    repeat<kAhead>([&](int i) {
      if (!cells[i].valid) return;
      repeat<kPack>([&](int j) { values[i][j] = Channel(cells[i], affines[j], windows[i], j).result(); });
      if constexpr (!kTurns) worker.store(output.data, cells[i].pooled_pixel, values[i]);
    });
    if constexpr (kTurns) output.store(worker, tile, values);
  });
}
