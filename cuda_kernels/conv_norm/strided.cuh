// Pooled images that are not channels-last. A tile of them is turned in shared memory, so that neighbouring threads
// access neighbouring pixels.
#pragma once

#include "conv_norm/cells.cuh"

using TileValues = Array<Floats<kPack>, kAhead>;

template <class T>
struct Strided {
  T* data;
  i64 sample_stride, channel_stride, row_stride, column_stride;

  // All threads must call these two.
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
  __device__ static int slot(int j) { return j * (kSlab / kChannels) + threadIdx.x / kTile; }

  __device__ static float& turned(int slot, int place) {
    __shared__ float tile[kSlab][kTile + 1];
    return tile[slot][place];
  }

  template <class F>
  __device__ void each_element(const Worker& worker, Span tile, F f) const {
    repeat<kCells>([&](int i) {
      const Cell cell = worker.images.locate(tile.first + place(i), place(i) < tile.count);
      T* address = data + cell.sample * sample_stride + cell.row * row_stride + cell.column * column_stride +
                   (worker.first_channel + slot(0)) * channel_stride;
      repeat<kChannels>([&](int j) {
        f(i, j, address, cell.pooled && slot(j) < worker.channels);
        address += kSlab / kChannels * channel_stride;
      });
    });
  }
};
