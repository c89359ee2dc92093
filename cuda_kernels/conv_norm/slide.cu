// Applies a stage whose statistics are known and whose pool slides. Such a stage has no `after`.
//
// Neighbouring frames share pixels through the caches. Finding the maxima again would make the backward pass read as
// many pixels twice over, so with `kChooses` their places are kept.
#include "conv_norm/operands.cuh"
#include "conv_norm/sliding.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_slide(const Grid grid, const ImageTensor<Input> x, const StageNorm norm, const OperandTensors operands,
                    const ImageTensor<Output> output, Choice* choices) {
  const Worker worker(grid);
  const auto slopes = operands.slopes(worker);
  const auto affines = load_affines(worker, norm);
  worker.each_tile([&](Span tile) {
    const auto cells = worker.cells(tile);
    const auto frame_of = [&](int i) {
      return Frame{worker.images, cells[i].sample, int(cells[i].row), int(cells[i].column)};
    };
    const auto pixels = array<kAhead>([&](int i) {
      const Frame frame = frame_of(i);
      return array<kFrame>([&](int k) { return worker.load(x.data, frame.pixel(k), cells[i].valid && frame.has(k)); });
    });
    TileValues values = {};
    repeat<kAhead>([&](int i) {
      if (!cells[i].valid) return;
      const Frame frame = frame_of(i);
      Array<int, kPack> chosen;
      repeat<kPack>([&](int j) {
        // As in PyTorch, the first of equal values wins, and so does NaN.
        Largest best = {frame.first(), -__int_as_float(0x7f800000)};
        float sum = 0.0f;
        repeat<kFrame>([&](int k) {
          const float value = before()({affines[j](pixels[i][k][j]), 0.0f, slopes[j]})[0];
          sum += frame.has(k) ? value : 0.0f;
          if (frame.has(k) && (value > best.value || isnan(value))) best = {k, value};
        });
        values[i][j] = kAverages ? sum * frame.share() : best.value;
        chosen[j] = best.index;
      });
      if constexpr (!kTurns) worker.store(output.data, cells[i].pooled_pixel, values[i]);
      if constexpr (kChooses) worker.store(choices, cells[i].pooled_pixel, chosen);
    });
    if constexpr (kTurns) output.store(worker, tile, values);
  });
}
