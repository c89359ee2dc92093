// What both passes of the pairwise products share. A warp takes one sample at a time, with `kVectors` vectors of `kSize`.
// It has a square in shared memory, with a cell for each product of two of them.
#pragma once

#include "common/columns.cuh"
#include "common/memory.cuh"

#include "config.h"

constexpr int kThreads = kWarps * kWarpSize;
constexpr int kSide = fragments_in(kVectors), kDepth = fragments_in(kSize);

using Cell = unsigned short;  // counts floats from the start of a square

// The squares of all warps, one below the other.
using Squares = SharedColumns<0, kSide>;
constexpr int kCells = kSide * kSide * Squares::kFragmentBytes / sizeof(float);

__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize; }

__device__ __forceinline__ Cell cell_of(int row, int column) {
  const int fragment = Squares::first_byte(row / kFragment, column / kFragment) / sizeof(float);
  return fragment + column % kFragment * Squares::kPitch + row % kFragment;
}

// Calls f(sample) for each of the warp's.
template <class F>
__device__ __forceinline__ void each_sample(i64 samples, F f) {
  for (i64 sample = i64(blockIdx.x) * kWarps + warp(); sample < samples; sample += i64(gridDim.x) * kWarps) f(sample);
}

// The two vectors of each of the `kPairs` pairs. They are in these tensors, or else config.h knows them.
struct Pairs {
  Strided<const i64, 1> left, right;

  // The thread block calls f(p, i, j) for each. An index that is out of range fails the launch, and counts as 0.
  template <class F>
  __device__ void each(F f) const {
    bool failed = false;
    const auto checked = [&](i64 index) {
      if (index < 0) index += kVectors;
      const bool is_valid = index >= 0 && index < kVectors;
      failed |= !is_valid;
      return is_valid ? int(index) : 0;
    };
    for (int p = threadIdx.x; p < kPairs; p += kThreads) {
      if constexpr (kPairsAreGiven) {
        f(p, checked(*left.address(p)), checked(*right.address(p)));
      } else {
        const int place = known_pair(p);
        f(p, place / kVectors, place % kVectors);
      }
    }
    if (failed) fail_on_index();
  }
};
