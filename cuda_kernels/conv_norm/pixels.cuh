// How the kernels that run a row program on pixels share out a batch of images.
//
// A cell is a pool's window, or the pixels that a transposed convolution makes of one. A thread block takes a box of
// cells. A warp takes `kDown` fragments of 16 cells at a time, and works on one place in all of them after another.
// Lane 4 g + t has the cells g and g + 8 of each fragment.
#pragma once

#include "conv_norm/pixel_ops.cuh"

// Depth, height and width, or a place among those.
struct Three {
  int z, y, x;

  constexpr int count() const { return z * y * x; }
  constexpr Three operator+(Three other) const { return {z + other.z, y + other.y, x + other.x}; }
  constexpr Three operator*(Three other) const { return {z * other.z, y * other.y, x * other.x}; }

  __device__ __forceinline__ Three place(unsigned index) const {
    asm("" : "+r"(index));  // or a small one is divided in 16 bits, which takes three times the instructions
    const unsigned line = z * y > 1 ? index / x : 0, plane = z > 1 ? line / y : 0;
    return {int(plane), int(line - plane * y), int(index - line * x)};
  }

  constexpr int index(Three at) const { return (at.z * y + at.y) * x + at.x; }

  constexpr bool has(Three at) const { return unsigned(at.z) < z && unsigned(at.y) < y && unsigned(at.x) < x; }
};

// Where a box lies.
struct Corner {
  unsigned sample;
  Three cell;
};

// In pixel_sinks.cuh.
struct ByPixels;
struct ByChannels;
struct Summed;
struct Moments;

#include "config.h"

constexpr int kThreads = kWarps * kWarpSize;

__device__ __forceinline__ Corner own_corner() {
  return {blockIdx.x / kBoxes.count(), kBoxes.place(blockIdx.x % kBoxes.count()) * kBox};
}
