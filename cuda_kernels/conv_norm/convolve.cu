// Convolves and pools, so that the convolution's result never leaves the registers.
//
// With `kMoments` it does the work of the moments kernel, and writes each window's extreme. Else it applies the stage.
#include "conv_norm/convolve.cuh"
#include "conv_norm/stage.cuh"
#include "conv_norm/sums.cuh"

struct Tiles {
  i64 count;
  Divisor down, across;  // in one image

  __device__ Corner corner(unsigned tile) const {
    const unsigned line = across.quotient(tile);
    return {down.quotient(line), down.remainder(line) * kTileRows, across.remainder(tile) * kFragment};
  }
};

// The first of the thread's channels in its n-th fragment, within the chunk.
__device__ __forceinline__ int first_slot(int n) { return (warp_across() * kAcross + n) * kFragment + lane_column(); }

__device__ __forceinline__ Cell own_cell(const Images& images, Corner corner, int m, int h) {
  const unsigned down = images.down.value, across = images.across.value;
  const unsigned row = corner.row + warp_down() * kDown + m, column = corner.column + h * 8 + lane() / 4;
  return images.locate((corner.sample * down + row) * across + column, row < down && column < across);
}

__device__ __forceinline__ void store(const Worker& worker, const ImageTensor<Output>& output, const Cell& cell,
                                      int slot, const Floats<kPack>& values) {
  Output* const first =
      output.pixel(cell.sample, 0, cell.row, cell.column) + (worker.first_channel + slot) * output.channel_stride();
  if constexpr (kPacksOutput) {
    Packet<Output, kPack> packet;
    repeat<kPack>([&](int j) { packet.at[j] = Output(values[j]); });
    if (slot < worker.channels) *reinterpret_cast<Packet<Output, kPack>*>(first) = packet;
  } else {
    repeat<kPack>([&](int j) {
      if (slot + j < worker.channels) first[j * output.channel_stride()] = Output(values[j]);
    });
  }
}

// The grid describes the convolution's result, and `height` and `width` x. Each row of warps is a part of `partials`.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_convolve(const Grid grid, const ImageTensor<Input> x, const StageNorm norm, const i64 height,
                       const i64 width, const Filters filters, const Tiles tiles, const ImageTensor<Output> output,
                       const Partials<2> partials) {
  const Worker worker(grid);
  Patch patch;
  patch.request(x, height, width, tiles.corner(worker.part), 0, true);
  __shared__ Affine affines[kChunkFragments * kFragment];
  if (threadIdx.x < kChunkFragments * kFragment) affines[threadIdx.x] = affine_of(worker, norm, threadIdx.x);
  filters.stage(worker);

  Moments moments[kAcross];
  int buffer = 0;
#pragma unroll 1
  for (unsigned tile = worker.part; tile < tiles.count; tile += worker.parts) {
    Windows sums = {};
#pragma unroll 1
    for (int slice = 0; slice < kSlices; ++slice, buffer ^= 1) {
      patch.stage(buffer);
      const unsigned next = slice + 1 < kSlices ? tile : tile + worker.parts;
      patch.request(x, height, width, tiles.corner(next), (slice + 1) % kSlices, next < tiles.count);
      __syncthreads();
#pragma unroll 1
      for (int step = 0; step < kSliceSteps; ++step) convolve(sums, buffer, slice, step);
    }

    const Corner corner = tiles.corner(tile);
    repeat<kAcross>([&](int n) {
      const auto own_affines = array<kPack>([&](int j) { return affines[first_slot(n) + j]; });
      repeat<kDown, 2>([&](int m, int h) {
        const Cell cell = own_cell(worker.images, corner, m, h);
        if (!cell.valid) return;
        Floats<kPack> window[kWindow];
        repeat<kWindow, kPack>([&](int k, int j) {
          // The moments must see the rounding of the extremes, or a flat channel would be nothing but that error.
          const float x = sums[k].at[m][n](h, j);
          window[k][j] = kMoments ? float(Output(x)) : x;
        });
        repeat<kMoments ? kWindow : 0>([&](int k) {
          if (cell.has(k)) moments[n].add(window[k]);
        });
        Floats<kPack> values;
        repeat<kPack>([&](int j) {
          const Channel channel(cell, own_affines[j], window, j);
          values[j] = kMoments ? channel.extreme().value : channel.result();
        });
        if (cell.pooled) store(worker, output, cell, first_slot(n), values);
      });
    });
  }

  repeat<kMoments ? kAcross : 0, kPack>([&](int n, int j) {
    const int slot = first_slot(n) + j;
    const auto sums = array<2>([&](int k) { return group_sum<kWarpSize, kLanes>(moments[n](k, j)); });
    if (lane() >= kLanes || slot >= worker.channels) return;
    double* const partial = partials.at(0, worker.first_channel + slot, worker.part * kWarpsDown + warp_down());
    repeat<2>([&](int k) { partial[k] = sums[k]; });
  });
}
