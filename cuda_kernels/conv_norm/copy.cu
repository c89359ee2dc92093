// Makes images channels-last, for the rare convolution or saved-tensor hook that gives them in another layout.
#include "conv_norm/strided.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_copy(const Grid grid, Input* copy, const StageNorm, const Strided<Input> x) {
  const Worker worker(grid);
  worker.each_tile([&](Span tile) {
    const auto cells = worker.cells(tile);
    const TileValues values = x.load(worker, tile);
    repeat<kAhead>([&](int i) {
      if (cells[i].valid) worker.store(copy, cells[i].pixel, values[i]);
    });
  });
}
