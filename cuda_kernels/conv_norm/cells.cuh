// How the kernels walk over a batch of channels-last images.
//
// A cell is the window of pixels that is pooled into one, or a single pixel if there is no pool. sliding.cuh has those
// of pools that overlap or pad. The cells are cut into segments that share their statistics: the whole batch, or one
// for each sample. The channels are cut into chunks.
//
// A thread block has one chunk of one segment, and shares the segment's tiles with others. Each row of `kLanes` threads
// has `kAhead` cells of a tile, and each thread `kPack` neighbouring channels of those.
#pragma once

#include "common/fragment.cuh"
#include "conv_norm/norm.cuh"
#include "conv_norm/word.cuh"

#include "config.h"

constexpr int kWindow = kWindowDepth * kWindowHeight * kWindowWidth;
constexpr int kChunk = kLanes * kPack, kRows = kThreads / kLanes, kTile = kRows * kAhead;

// Where a cell's k-th pixel lies in it.
constexpr int layer_of(int k) { return k / (kWindowHeight * kWindowWidth); }
constexpr int row_of(int k) { return k / kWindowWidth % kWindowHeight; }
constexpr int column_of(int k) { return k % kWindowWidth; }

struct Cell {
  unsigned sample, layer, row, column;
  unsigned pixel, pooled_pixel;  // its first one among the input's, and its own among the output's
  int depth, height, width;      // of its part that is inside the image
  bool valid;                    // whether there is anything to do
  bool pooled;                   // false too where the pool drops the image's edge

  __device__ bool has(int k) const {
    return !kRagged || (layer_of(k) < depth && row_of(k) < height && column_of(k) < width);
  }
  __device__ int count() const { return kRagged ? depth * height * width : kWindow; }
};

// Without `kVolumes`, an image has one layer.
struct Images {
  i64 channels, depth, height, width, pooled_depth, pooled_height, pooled_width;
  Divisor deep, down, across;  // the cells of one image that are visited

  __device__ Cell locate(unsigned index, bool valid) const {
    const unsigned line = across.quotient(index), plane = down.quotient(line);
    Cell cell;
    cell.column = across.remainder(index);
    cell.row = down.remainder(line);
    cell.layer = kVolumes ? deep.remainder(plane) : 0;
    cell.sample = kVolumes ? deep.quotient(plane) : plane;
    const unsigned front = cell.layer * kWindowDepth, top = cell.row * kWindowHeight, left = cell.column * kWindowWidth;
    const unsigned first_plane = kVolumes ? cell.sample * int(depth) + front : plane;
    const unsigned pooled_plane = kVolumes ? cell.sample * int(pooled_depth) + cell.layer : plane;
    cell.pixel = kWindow == 1 ? index : (first_plane * int(height) + top) * int(width) + left;
    cell.pooled_pixel =
        kRagged ? (pooled_plane * int(pooled_height) + cell.row) * int(pooled_width) + cell.column : index;
    cell.depth = kVolumes ? min(kWindowDepth, int(depth) - int(front)) : 1;
    cell.height = min(kWindowHeight, int(height) - int(top));
    cell.width = min(kWindowWidth, int(width) - int(left));
    cell.valid = valid;
    cell.pooled = valid && (!kRagged || (cell.row < unsigned(pooled_height) && cell.column < unsigned(pooled_width) &&
                                         (!kVolumes || cell.layer < unsigned(pooled_depth))));
    return cell;
  }
};

// A thread's channels of one pixel.
template <class T>
struct Pixel {
  Packet<T, kPack> packet;

  __device__ float operator[](int j) const { return float(packet.at[j]); }
};

// Channels-last images whose pixels lie one stride apart, as in a slice of the channels.
template <class T>
using Pitched = Vector<T>;

struct Grid {
  Images images;
  i64 segment_cells;
  i64 chunk_channels;  // up to kChunk
  Divisor chunks;
  Divisor parts;  // the thread blocks that share a chunk of a segment
};

// Some neighbouring cells of a segment.
struct Span {
  unsigned first, count;
};

// One thread's place in the grid.
struct Worker {
  const Images& images;
  unsigned segment, part, parts, segment_cells;
  int first_channel, channels;  // of the chunk

  __device__ explicit Worker(const Grid& grid, unsigned block = blockIdx.x)
      : images(grid.images),
        segment(grid.parts.quotient(grid.chunks.quotient(block))),
        part(grid.parts.remainder(grid.chunks.quotient(block))),
        parts(grid.parts.value),
        segment_cells(grid.segment_cells),
        first_channel(grid.chunks.remainder(block) * int(grid.chunk_channels)),
        channels(min(int(grid.chunk_channels), int(images.channels) - first_channel)) {}

  __device__ static int row() { return threadIdx.x / kLanes; }
  __device__ static int slot() { return threadIdx.x % kLanes * kPack; }  // its first channel within the chunk
  __device__ static int place(int i) { return i * kRows + row(); }       // its i-th cell within a tile

  // Kernels that follow one another go in opposite directions, and so begin with what is still in the L2 cache.
  template <bool Reversed = false, class F>
  __device__ void each_tile(F f) const {
    const unsigned tiles = (segment_cells + kTile - 1) / kTile;
#pragma unroll 1
    for (unsigned i = part; i < tiles; i += parts) {
      const unsigned start = (Reversed ? tiles - 1 - i : i) * kTile;
      f(Span{segment * segment_cells + start, min(kTile, segment_cells - start)});
    }
  }

  __device__ Array<Cell, kAhead> cells(Span tile) const {
    return array<kAhead>([&](int i) {
      return images.locate(tile.first + place(i), place(i) < tile.count && slot() < channels);
    });
  }

  // Gives the batch's first values if the pixel is not wanted. A branch around the load would be merged with the one
  // around its use, and leave one load in flight at a time.
  template <class T>
  __device__ Pixel<T> load(Pitched<T> from, unsigned pixel, bool wanted) const {
    using Bits = typename Word<sizeof(Pixel<T>)>::Type;
    const Bits* const address =
        reinterpret_cast<const Bits*>(from.data + (wanted ? offset(pixel, from.strides[0]) : 0));
    // With `kStreams`, the L2 cache drops what is read before what is written, which the next kernel wants.
    const Bits word = kStreams ? __ldcs(address) : __ldg(address);
    Pixel<T> x;
    memcpy(&x, &word, sizeof(x));
    return x;
  }

  template <class T>
  __device__ Pixel<T> load(const T* data, unsigned pixel, bool wanted) const {
    return load(Pitched<T>{data, images.channels}, pixel, wanted);
  }

  // From a pointer, or from `Pitched` images.
  template <class From>
  __device__ auto load(From data, const Array<Cell, kAhead>& cells) const {
    return array<kAhead>([&](int i) {
      return array<kWindow>([&](int k) { return load(data, pixel(cells[i], k), cells[i].valid && cells[i].has(k)); });
    });
  }

  template <class T, class Numbers>
  __device__ void store(T* data, unsigned pixel, const Numbers& values) const {
    Packet<T, kPack> packet;
    repeat<kPack>([&](int j) { packet.at[j] = T(values[j]); });
    *reinterpret_cast<Packet<T, kPack>*>(data + offset(pixel, images.channels)) = packet;
  }

  __device__ unsigned pixel(const Cell& cell, int k) const {
    return cell.pixel + (layer_of(k) * int(images.height) + row_of(k)) * int(images.width) + column_of(k);
  }

 private:
  __device__ i64 offset(unsigned pixel, i64 pitch) const {
    return i64(pixel) * unsigned(pitch) + unsigned(first_channel + slot());
  }
};
