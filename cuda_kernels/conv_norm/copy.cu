// Makes images channels-last, for a pool that is given them in another layout, as by a saved-tensor hook.
#include "conv_norm/image_tensor.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_copy(const Grid grid, const ImageTensor<Input> copy, const StageNorm, const ImageTensor<Input> x) {
  const Worker worker(grid);
  worker.each_tile([&](Span tile) {
    const auto cells = worker.cells(tile);
    const TileValues values = x.load(worker, tile);
    repeat<kAhead>([&](int i) {
      if (cells[i].valid) worker.store(copy.data, cells[i].pixel, values[i]);
    });
  });
}
