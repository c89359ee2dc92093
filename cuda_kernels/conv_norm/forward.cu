// Applies a stage whose statistics are known. With `kSkips`, it also writes what goes into the pool.
#include "conv_norm/operands.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_forward(const Grid grid, const ImageTensor<Input> x, const StageNorm norm, const OperandTensors operands,
                      const ImageTensor<Output> output, Skip* skip) {
  const Worker worker(grid);
  const auto slopes = operands.slopes(worker);
  const auto affines = load_affines(worker, norm);
  worker.each_tile([&](Span tile) {
    const auto cells = worker.cells(tile);
    const auto windows = x.windows<kTurnsInput>(worker, tile, cells);
    const auto residuals = operands.residuals(worker, tile, cells);
    TileValues values = {};
    repeat<kAhead>([&](int i) {
      const Cell& cell = cells[i];
      if (!cell.valid) return;
      Floats<kPack> activated[kWindow];
      repeat<kPack>([&](int j) {
        const Channel channel(cell, affines[j], windows[i], j, {residuals[i][0][j], slopes[j]});
        values[i][j] = channel.result();
        if constexpr (kSkips) repeat<kWindow>([&](int k) { activated[k][j] = channel.activate(channel.x[k]); });
      });
      if (!kTurns && (!kSkips || cell.pooled)) worker.store(output.data, cell.pooled_pixel, values[i]);
      repeat<kWindow>([&](int k) {
        if (kSkips && cell.has(k)) worker.store(skip, worker.pixel(cell, k), activated[k]);
      });
    });
    if constexpr (kTurns) output.store(worker, tile, values);
  });
}
