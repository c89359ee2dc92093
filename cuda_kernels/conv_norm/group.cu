// Applies a stage whose statistics are known, then a group norm and the activation `last`, in one pass.
//
// A thread block has whole groups of one sample. The stage's results wait in shared memory, a channel to each row of
// `pitch` floats, until the group norm's statistics are known. With `kTurns` the output is contiguous, and so has
// those rows too.
#include "conv_norm/stage.cuh"
#include "conv_norm/image_tensor.cuh"
#include "conv_norm/sums.cuh"

// Writes the statistics to `group_norm`, and the stage's results to `kept` unless that is null.
// `per_element` is the reciprocal of a group's number of elements.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_group(const Grid grid, const ImageTensor<Input> x, const StageNorm norm, const GroupNorm group_norm,
                    const i64 pitch, const double per_element, Middle* kept, Output* output) {
  __shared__ double sums[2][kChunk];
  __shared__ Affine chunk[kChunk];
  float* const results = reinterpret_cast<float*>(shared_memory());
  const auto result = [&](int slot, int pixel) -> float& { return results[slot * int(pitch) + pixel]; };

  const Worker worker(grid);
  const int channel = worker.first_channel + min(int(threadIdx.x), worker.channels - 1);
  const Affine parameters = threadIdx.x < kChunk ? group_norm.parameters(worker.segment, channel) : Affine{};
  const auto affines = load_affines(worker, norm);
  const unsigned first_pixel = worker.segment * worker.segment_cells;
  Moments moments;
  worker.each_tile([&](Span tile) {
    const auto cells = worker.cells(tile);
    const auto windows = x.windows<kTurnsInput>(worker, tile, cells);
    repeat<kAhead>([&](int i) {
      if (!cells[i].valid) return;
      Floats<kPack> values;
      repeat<kPack>([&](int j) {
        values[j] = Middle(Channel(cells[i], affines[j], windows[i], j).result());
        result(worker.slot() + j, tile.first - first_pixel + worker.place(i)) = values[j];
      });
      moments.add(values);
      if (kept) worker.store(kept, cells[i].pooled_pixel, values);
    });
  });
  sum_over_rows<2>(worker, moments, [&](int k, int slot, double sum) { sums[k][slot] = sum; });
  __syncthreads();

  if (const int slot = threadIdx.x; slot < worker.channels) {
    const int size = group_norm.group_size.value, start = slot - group_norm.group_size.remainder(slot);
    Pair total = {};
#pragma unroll 4
    for (int i = start; i < start + size; ++i) repeat<2>([&](int k) { total[k] += sums[k][i]; });
    const Statistics statistics(total[0], total[1], per_element);
    chunk[slot] = group_norm.normalising(parameters, statistics.mean, statistics.variance);
    if (slot == start) {
      group_norm.mean.set(group_norm.group(worker.segment, channel), statistics.mean);
      group_norm.variance.set(group_norm.group(worker.segment, channel), statistics.variance);
    }
  }
  __syncthreads();

  if constexpr (kTurns) {
    constexpr int kAcross = kThreads / kChunk < kWarpSize ? kWarpSize : kThreads / kChunk;
    const int count = worker.segment_cells;
#pragma unroll 1
    for (int slot = threadIdx.x / kAcross; slot < worker.channels; slot += kThreads / kAcross) {
      Output* const row = output + (worker.segment * grid.images.channels + worker.first_channel + slot) * count;
      const Affine own = chunk[slot];
#pragma unroll 4
      for (int pixel = threadIdx.x % kAcross; pixel < count; pixel += kAcross) {
        row[pixel] = Output(last()({own(result(slot, pixel))})[0]);
      }
    }
  } else if (worker.slot() < worker.channels) {
    const auto own = array<kPack>([&](int j) { return chunk[worker.slot() + j]; });
#pragma unroll 2
    for (int pixel = worker.row(); pixel < worker.segment_cells; pixel += kRows) {
      Floats<kPack> values;
      repeat<kPack>([&](int j) { values[j] = last()({own[j](result(worker.slot() + j, pixel))})[0]; });
      worker.store(output, first_pixel + pixel, values);
    }
  }
}
