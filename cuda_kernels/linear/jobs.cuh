// The kinds of job that the jobs kernel runs. Each takes its factors straight from global memory, and is given the
// index of the thread block among its own.
#pragma once

#include "common/memory.cuh"

constexpr int kJobWarps = 8;

// A product of any size, cut into a tile for each thread block. Its warps form a grid with M x N blocks each, and
// those that the grid leaves over split the sum's terms. `Batch` blocks of terms are in flight at a time.
template <class Precision, int M, int N, int WarpRows, int WarpColumns, int Batch>
struct ProductJob {
  static constexpr int kGrid = WarpRows * WarpColumns, kShares = kJobWarps / kGrid;

  int first_row, first_column, split, splits;
  Tile<float, M, N> sums = {};

  // The result is `across` tiles wide. Thread blocks split the terms too, `splits` ways.
  __device__ ProductJob(unsigned block, unsigned across, unsigned splits)
      : first_row((block / splits / across * WarpRows + warp() % kGrid / WarpColumns) * M),
        first_column((block / splits % across * WarpColumns + warp() % WarpColumns) * N),
        split(block % splits),
        splits(splits) {}

  // Adds a b^T.
  template <class A, class B>
  __device__ void multiply_add(const A& a, const B& b) {
    const int depth = (*a.columns + kBlock - 1) / kBlock, stride = kShares * splits * Batch;
#pragma unroll 1
    for (int first = (split * kShares + warp() / kGrid) * Batch; first < depth; first += stride) {
      decltype(a.load(0, 0)) left[Batch][M];
      repeat<Batch, M>([&](int k, int m) { left[k][m] = a.load(first_row + m, first + k); });
      ::multiply_add<Precision, Batch>(
          sums, [&](int m, int k) { return left[k][m]; }, [&](int n, int k) { return b.load(first_column + n, first + k); });
    }
  }

  // Calls epilogue(m, n, block) for each block of the thread block's sum.
  template <class F>
  __device__ void finish(F epilogue) const {
    if constexpr (kShares == 1) {
      repeat<M, N>([&](int m, int n) { epilogue(first_row + m, first_column + n, sums.at[m][n]); });
    } else {
      const Shared<float, 0, M * N> shares;
      repeat<M, N>([&](int m, int n) { shares.store(warp(), m * N + n, sums.at[m][n]); });
      __syncthreads();
      for (int i = warp() / kGrid; i < M * N; i += kShares) {
        Block<float> sum = {};
        repeat<kShares>([&](int share) { sum += shares.load(share * kGrid + warp() % kGrid, i); });
        epilogue(first_row + i / N, first_column + i % N, sum);
      }
    }
  }

 private:
  __device__ static int warp() { return threadIdx.x / kWarpSize % kJobWarps; }
};

// Sums the rows of `matrix`, in `splits` parts that go to the rows of `sums`. A thread block is `WarpColumns` blocks
// wide, and its other warps split the rows.
template <int WarpColumns, class Matrix, class Sums>
__device__ void sum_rows_job(unsigned block, unsigned splits, const Matrix& matrix, const Sums& sums) {
  constexpr int kShares = kJobWarps / WarpColumns;
  const int warp = threadIdx.x / kWarpSize, split = block % splits;
  const int n = block / splits * WarpColumns + warp % WarpColumns;
  Block<float> sum = {};
#pragma unroll 4
  for (int m = split * kShares + warp / WarpColumns; i64(m) * kBlock < *matrix.rows; m += splits * kShares) {
    const i64 rows = *matrix.rows - i64(m) * kBlock;  // a row that is repeated has no end of its own
    sum += crop(convert<float>(matrix.load(m, n)), rows < kBlock ? rows : kBlock, kBlock);
  }
  if constexpr (kShares > 1) {
    const Shared<float, 0, 1> shares;
    shares.store(warp, 0, sum);
    __syncthreads();
    if (warp >= WarpColumns) return;
    repeat<kShares - 1>([&](int share) { sum += shares.load((share + 1) * WarpColumns + warp, 0); });
  }
  sums.shifted(split * *sums.columns).store(0, n, column_sums(sum));
}
