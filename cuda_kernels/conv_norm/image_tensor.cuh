// Images with one pixel for each cell, in any layout. Unless they are channels-last, a tile of them is turned in shared
// memory, so that neighbouring threads access neighbouring pixels.
#pragma once

#include "conv_norm/cells.cuh"

using TileValues = Array<Floats<kPack>, kAhead>;

// All images of a kernel take turns in the same memory.
__device__ __forceinline__ float& turned(int slot, int place) {
  __shared__ float tile[kChunk][kTile + 1];
  return tile[slot][place];
}

// [sample, channel, layer, row, column]
template <class T>
struct ImageTensor : Strided<T, 5> {
  using Strided<T, 5>::data;

  __device__ i64 channel_stride() const { return this->strides[1]; }

  // The address of a pixel's first channel.
  template <class... Index>
  __device__ T* pixel(unsigned sample, Index... index) const {
    return this->address(sample, 0, index...);
  }

  // All pixels of the tile's cells. Only images that need no turning can have more than one for each.
  template <bool Turns>
  __device__ auto windows(const Worker& worker, Span tile, const Array<Cell, kAhead>& cells) const {
    static_assert(!Turns || kWindow == 1);
    if constexpr (Turns) {
      const TileValues values = load(worker, tile);
      return array<kAhead>([&](int i) { return Array<Floats<kPack>, 1>{{values[i]}}; });
    } else {
      return worker.load(static_cast<const T*>(data), cells);
    }
  }

  // All threads must call these two, and so the one above.
  __device__ TileValues load(const Worker& worker, Span tile) const {
    T found[kCells][kChannels];
    each_element(worker, tile, [&](int i, int j, T* address, bool inside) {
      found[i][j] = __ldg(inside ? address : data);
    });
    __syncthreads();
    repeat<kCells, kChannels>([&](int i, int j) { turned(slot(j), place(i)) = float(found[i][j]); });
    __syncthreads();
    TileValues values;
    repeat<kAhead, kPack>([&](int i, int j) { values[i][j] = turned(worker.slot() + j, worker.place(i)); });
    return values;
  }

  __device__ void store(const Worker& worker, Span tile, const TileValues& values) const {
    __syncthreads();
    repeat<kAhead, kPack>([&](int i, int j) { turned(worker.slot() + j, worker.place(i)) = values[i][j]; });
    __syncthreads();
    each_element(worker, tile, [&](int i, int j, T* address, bool inside) {
      if (inside) *address = T(turned(slot(j), place(i)));
    });
  }

 private:
  // On this side, a thread has `kChannels` channels of `kCells` cells.
  static constexpr int kCells = ceil_div(kTile, kThreads), kChannels = kAhead * kPack / kCells;

  __device__ static int place(int i) { return i * kThreads + threadIdx.x % kTile; }
  __device__ static int slot(int j) { return j * (kChunk / kChannels) + threadIdx.x / kTile; }

  template <class F>
  __device__ void each_element(const Worker& worker, Span tile, F f) const {
    repeat<kCells>([&](int i) {
      const Cell cell = worker.images.locate(tile.first + place(i), place(i) < tile.count);
      T* address =
          pixel(cell.sample, cell.layer, cell.row, cell.column) + (worker.first_channel + slot(0)) * channel_stride();
      repeat<kChannels>([&](int j) {
        f(i, j, address, cell.pooled && slot(j) < worker.channels);
        address += kChunk / kChannels * channel_stride();
      });
    });
  }
};
