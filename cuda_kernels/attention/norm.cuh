// What the two passes of the residual norm share. `kLanes` lanes take a row, and the grid strides over the rows.
#pragma once

#include "attention/batched.cuh"
#include "common/layer_norm.cuh"

#include "config.h"

using Row = LaneRow<kWidth, kLanes, kPack, kAllPack>;

constexpr int kRowsPerBlock = kThreads / kLanes;

// Calls f(place, present) for each of the thread's rows. All lanes of a warp make each call.
template <class F>
__device__ __forceinline__ void each_row(const Batch<kDims>& batch, F f) {
  for (i64 first = i64(blockIdx.x) * kRowsPerBlock; first < batch.count; first += i64(gridDim.x) * kRowsPerBlock) {
    const i64 row = first + threadIdx.x / kLanes;
    f(batch.place(min(row, batch.count - 1)), row < batch.count);
  }
}

template <class T, int Pack>
__device__ __forceinline__ Row::Part load(const Batched<T, kDims, Pack>& x, const Place<kDims>& place) {
  return Row::load(Matrix<T>{&x.at(place, 0), 0, x.column_stride()}, 0);
}
