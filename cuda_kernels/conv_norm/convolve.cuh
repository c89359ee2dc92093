// A convolution as products on the tensor cores: cells by input channels, times input channels by output channels.
//
// A thread block keeps the filters of one chunk in shared memory. Its tile is 16 cells wide, and each warp has `kDown`
// rows of it and `kAcross` fragments of 16 channels. The pixels that a tile reads are its patch. They pass through
// shared memory in slices of channels, and one slice is on its way while the one before is multiplied.
#pragma once

#include "conv_norm/taps.cuh"

#include "conv_norm/image_tensor.cuh"

#include "conv_norm/factors.cuh"

constexpr int kWarpsDown = kThreads / kWarpSize / kWarpsAcross, kTileRows = kWarpsDown * kDown;
constexpr int kChunkFragments = kWarpsAcross * kAcross, kTaps = Down::kTaps * Across::kTaps;

// The channels in one instruction's sum, and in a slice.
constexpr int kDepth = 2 * kQuad, kSlice = kSliceSteps * kDepth;
constexpr int kSlices = ceil_div(kInputs, kSlice);

__device__ __forceinline__ int warp_down() { return threadIdx.x / kWarpSize / kWarpsAcross; }
__device__ __forceinline__ int warp_across() { return threadIdx.x / kWarpSize % kWarpsAcross; }

struct Filters {
  Strided<const Filter, 4> weight;  // [output, input, row, column]

  // In shared memory they are [tap][step][fragment][lane], in quads. The padding spreads the taps over the banks.
  static constexpr int kTapQuads = kSlices * kSliceSteps * kChunkFragments * kWarpSize, kPitch = kTapQuads + 1;
  static constexpr int kQuads = kTaps * kPitch;

  __device__ void stage(const Worker& worker) const {
    constexpr int kTogether = 32 / kQuad;
#pragma unroll 1
    for (int first = threadIdx.x; first < kTaps * kTapQuads; first += kTogether * kThreads) {
      const auto values = array<kTogether>([&](int i) { return load(worker, first + i * kThreads); });
      repeat<kTogether>([&](int i) {
        const int index = first + i * kThreads;
        if (index >= kTaps * kTapQuads) return;
        shared()[index % kTaps * kPitch + index / kTaps] = quad([&](int k) { return float(values[i][k]); });
      });
    }
  }

  __device__ static MmaFactor factor(int tap, int step, int fragment) {
    const int own = warp_across() * kAcross + fragment;
    return MmaFactor::at(shared() + tap * kPitch + (step * kChunkFragments + own) * kWarpSize + lane());
  }

 private:
  __device__ static uint4* shared() { return reinterpret_cast<uint4*>(shared_memory()); }

  // Neighbouring threads take neighbouring taps, as they lie in a contiguous tensor.
  __device__ Array<Filter, kQuad> load(const Worker& worker, unsigned index) const {
    const int tap = index % kTaps, row = index / kTaps % kWarpSize, factor = index / kTaps / kWarpSize;
    const int output = factor % kChunkFragments * kFragment + row % 8 / 2 * 4 + row / 16 * 2 + row % 2;
    const int input = factor / kChunkFragments * kDepth + row / 8 % 2 * kQuad;
    const Filter* const first =
        weight.address(worker.first_channel + output, input, tap / Across::kTaps, tap % Across::kTaps);
    const auto wanted = [&](int k) { return output < worker.channels && input + k < kInputs; };
    return gather<kQuad>(first, weight.strides[1], wanted);
  }
};

// Its first cell.
struct Corner {
  unsigned sample, row, column;
};

// A slice of a tile's patch. Each thread fetches whole pixels.
struct Patch {
  static constexpr int kHeight = Down::span(kTileRows), kWidth = Across::span(kFragment);
  static constexpr int kOwn = ceil_div(kHeight * kWidth, kThreads);

  // In shared memory a pixel has an odd number of quads, and the columns are sorted by their place in a step.
  // So the pixels that 8 cells read with one tap lie in different banks.
  static constexpr int kPixelQuads = 2 * kSliceSteps + 1, kSteps = ceil_div(kWidth, Across::kStep);
  static constexpr int kRowQuads = kSteps * Across::kStep * kPixelQuads, kQuads = kHeight * kRowQuads;

  using Bits = typename Word<sizeof(Input) * kInputPack>::Type;
  Array<Bits, kSlice / kInputPack> words[kOwn];

  // Outside the images it is zero.
  __device__ void request(const ImageTensor<Input>& x, int height, int width, Corner corner, int slice, bool wanted) {
    repeat<kOwn>([&](int i) {
      const int row = corner.row * Down::kStep + Down::kFirst + pixel(i) / kWidth;
      const int column = corner.column * Across::kStep + Across::kFirst + pixel(i) % kWidth;
      const bool inside = wanted && pixel(i) < kHeight * kWidth && unsigned(row) < height && unsigned(column) < width;
      const int first = kSlices == 1 ? 0 : slice * kSlice;
      const i64 stride = kInputPack == 1 ? x.channel_stride() : 1;
      const Input* const start = x.pixel(corner.sample, 0, row, column) + first * stride;
      words[i] = gather<kSlice / kInputPack>(reinterpret_cast<const Bits*>(start), stride, [&](int k) {
        return inside && (kInputs % kSlice == 0 || first + k * kInputPack < kInputs);
      });
    });
  }

  __device__ void stage(int buffer) const {
    repeat<kOwn>([&](int i) {
      if (pixel(i) >= kHeight * kWidth) return;
      uint4* const target = place(buffer, pixel(i) / kWidth, pixel(i) % kWidth);
      repeat<kSlice / kQuad>([&](int q) { target[q] = quad([&](int k) { return value(i, q * kQuad + k); }); });
    });
  }

  // What the warp's cells read at these offsets from their first pixel.
  __device__ static MmaFactor factor(int buffer, int step, int row, int column) {
    const uint4* const first = place(buffer, warp_down() * kDown * Down::kStep + row, column);
    return MmaFactor::at(first + lane() % kFragment * kPixelQuads + 2 * step + lane() / kFragment);
  }

 private:
  __device__ static unsigned pixel(int i) { return i * kThreads + threadIdx.x; }

  __device__ static uint4* place(int buffer, unsigned row, unsigned column) {
    const int slot = column % Across::kStep * kSteps + column / Across::kStep;
    return reinterpret_cast<uint4*>(shared_memory()) + Filters::kQuads + buffer * kQuads + row * kRowQuads +
           slot * kPixelQuads;
  }

  __device__ float value(int i, int channel) const {
    Packet<Input, kInputPack> packet;
    memcpy(&packet, &words[i][channel / kInputPack], sizeof(packet));
    return float(packet.at[channel % kInputPack]);
  }
};

// A warp's part of a tile, for each pixel of the window.
using Windows = Array<Tile<float, kDown, kAcross>, kWindow>;

// Adds one step of a slice. It goes through the patch by columns, and loads each pixel once.
__device__ __forceinline__ void convolve(Windows& sums, int buffer, int slice, int step) {
  repeat<Across::kReach>([&](int column) {
    const auto pixels = array<Down::span(kDown)>([&](int row) { return Patch::factor(buffer, step, row, column); });
    repeat<Across::kTaps, Across::kWindow>([&](int tap_across, int b) {
      if (Across::offset(b, tap_across) != column) return;
      repeat<Down::kTaps, kAcross>([&](int tap_down, int n) {
        const auto filters = Filters::factor(tap_down * Across::kTaps + tap_across, slice * kSliceSteps + step, n);
        repeat<Down::kWindow, kDown>([&](int a, int m) {
          const int row = Down::offset(a, tap_down);
          if (row >= 0) multiply_add(sums[a * Across::kWindow + b].at[m][n], pixels[m * Down::kStep + row], filters);
        });
      });
    });
  });
}
