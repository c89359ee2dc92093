// The kinds of problem in a grouped GEMM. Each is given the index of the thread block among its own.
#pragma once

#include "common/columns.cuh"
#include "common/layer_norm.cuh"
#include "common/noise.cuh"
#include "common/reduce.cuh"
#include "common/row_reduce.cuh"
#include "common/row_sum.cuh"
#include "gemm/staging.cuh"

// Two weights as one, whose fragments of rows come from each in turn.
template <class Matrix>
struct Alternating {
  Matrix even, odd;

  __device__ auto request(int m, int n) const {
    Matrix either = even;
    if (m % 2) either.data = odd.data;
    return either.request(m / 2, n);
  }
};

template <class Matrix>
__device__ Alternating<Matrix> alternating(const Matrix& even, const Matrix& odd) {
  return {even, odd};
}

// One fragment of a `layer_norm_pass` on matrices in global memory. The warp reads the whole rows.
template <int Width, class... Matrices>
__device__ Fragment<float> normed_fragment(float eps, int m, int n, const Matrices&... matrices) {
  const auto same = [](auto x) { return x; };
  const auto fragments = [m](const auto& matrix) { return [&matrix, m](int, int j) { return matrix.load(m, j); }; };
  return layer_norm_pass(fragment_rows<Width, 1, fragments_in(Width)>(same, same), eps, fragments(matrices)...)(0, n);
}

// One fragment of an op in common/columns.cuh, on matrices in global memory. A tile may reach beyond the result.
template <int Width, class Op, class First, class... Others>
__device__ Fragment<float> along_rows_fragment(const Op& op, int m, int n, const First& first,
                                               const Others&... others) {
  const i64 rows = *first.rows - i64(m) * kFragment;
  if (rows <= 0 || n >= fragments_in(Width)) return {};
  return op(n, min(rows, i64(kFragment)), columns_of(first, m), columns_of(others, m)...);
}

// A lane's part of the sums of a left factor's rows. Beside a weight's gradient, those are its bias's.
struct LeftSums {
  Floats<2> at = {};

  template <class T>
  __device__ Fragment<T> add(const Fragment<T>& x) {
    repeat<2>([&](int h) { at[h] += (x(h, 0) + x(h, 1)) + (x(h, 2) + x(h, 3)); });
    return x;
  }

  // The warp's sums, in each column.
  __device__ Fragment<float> total() const {
    return row_sums(Fragment<float>::from([&](int h, int i) { return i == 0 ? at[h] : -0.0f; }));
  }
};

// A product of any size, cut into a tile for each thread block. Its warps form a grid with M x N fragments each, and
// those that the grid leaves over split the sum's terms. `Batch` fragments of terms are in flight at a time.
//
// If the grid takes all warps, the factors pass through shared memory. Otherwise each warp reads its own.
template <class Precision, int M, int N, int WarpRows, int WarpColumns, int Batch>
struct Gemm {
  static constexpr int kGrid = WarpRows * WarpColumns, kShares = kGemmWarps / kGrid;

  int first_row, first_column, split, splits, buffer = 0;
  Tile<float, M, N> sums = {};
  Array<LeftSums, M> left_sums;  // which cost nothing unless they are stored

  // The result is `across` tiles wide. Thread blocks split the terms too, `splits` ways.
  __device__ Gemm(unsigned block, unsigned across, unsigned splits)
      : first_row(block / splits / across * WarpRows * M + row_in_tile()),
        first_column(block / splits % across * WarpColumns * N + column_in_tile()),
        split(block % splits),
        splits(splits) {}

  // Adds a b^T.
  template <class A, class B>
  __device__ void multiply_add(const A& a, const B& b) {
    const int depth = (*a.columns + kFragment - 1) / kFragment;
    if constexpr (kShares == 1) {
      multiply_staged(a, b, depth);
    } else {
      const int first = split * kShares + gemm_warp() / kGrid, stride = kShares * splits;
      const auto factors = [&](int round) {
        const int k = first + round * stride;
        return request_factors<M, N>([&](int m) { return a.request(first_row + m, k); },
                                     [&](int n) { return b.request(first_column + n, k); });
      };
      pipeline<Batch>(ceil_div(depth - first, stride), factors, [&](int, const auto& x) {
        repeat<M>([&](int m) { left_sums[m].add(x.left[m].get()); });
        x.template add_to<Precision>(sums);
      });
    }
  }

  // Calls epilogue(m, n, fragments) for each fragment of the thread block's sum. With an `Alternating` factor,
  // `Weights` is 2 and `fragments` has that fragment of either product.
  template <int Weights = 1, class F>
  __device__ void finish(F epilogue) const {
    static_assert(N % Weights == 0);
    constexpr int kAcross = N / Weights;
    const int first = first_column / Weights;
    if constexpr (kShares == 1) {
      repeat<M, kAcross>([&](int m, int n) {
        epilogue(first_row + m, first + n, array<Weights>([&](int w) { return sums.at[m][n * Weights + w]; }));
      });
    } else {
      const Shared<float, 0, M * N> shares;
      repeat<M, N>([&](int m, int n) { shares.store(gemm_warp(), m * N + n, sums.at[m][n]); });
      __syncthreads();
      for (int i = gemm_warp() / kGrid; i < M * kAcross; i += kShares) {
        const auto fragments = array<Weights>([&](int w) {
          return ordered_sum<kShares>(Fragment<float>{}, [&](int share) {
            return shares.load(share * kGrid + gemm_warp() % kGrid, i * Weights + w);
          });
        });
        epilogue(first_row + i / kAcross, first + i % kAcross, fragments);
      }
    }
  }

  // To a matrix of one column, after `finish`.
  template <class Matrix>
  __device__ void store_left_sums(const Matrix& column) const {
    if (first_column != column_in_tile()) return;
    auto totals = array<M>([&](int m) { return left_sums[m].total(); });
    if constexpr (kShares > 1) {
      const Shared<float, 0, M> shares;
      __syncthreads();
      repeat<M>([&](int m) { shares.store(gemm_warp(), m, totals[m]); });
      __syncthreads();
      if (gemm_warp() >= kGrid) return;
      repeat<kShares - 1, M>([&](int other, int m) { totals[m] += shares.load((other + 1) * kGrid + gemm_warp(), m); });
    }
    if (first_column == 0) repeat<M>([&](int m) { column.store(first_row + m, 0, totals[m]); });
  }

 private:
  __device__ static int row_in_tile() { return gemm_warp() % kGrid / WarpColumns * M; }
  __device__ static int column_in_tile() { return gemm_warp() % WarpColumns * N; }

  template <class A, class B>
  __device__ void multiply_staged(const A& a, const B& b, int depth) {
    constexpr int kLeftBytes = 2 * M * WarpRows * Batch * kFragment * kFragment * sizeof(Precision);
    using Left = Staging<A, Precision, M * WarpRows, Batch, 0, Side::kLeft>;
    using Right = Staging<B, Precision, N * WarpColumns, Batch, kLeftBytes, Side::kRight>;
    const int top = first_row - row_in_tile(), start = first_column - column_in_tile();
    auto left = Left::request(a, top, split * Batch);
    auto right = Right::request(b, start, split * Batch);
#pragma unroll 1
    for (int k = split * Batch; k < depth; buffer ^= 1) {
      Left::store(buffer, left);
      Right::store(buffer, right);
      k += splits * Batch;
      left = Left::request(a, top, k);
      right = Right::request(b, start, k);
      __syncthreads();
      repeat<Batch>([&](int i) {
        ::multiply_add<Precision>(
            sums, [&](int m) { return left_sums[m].add(Left::load(buffer, row_in_tile() + m, i)); },
            [&](int n) { return Right::load(buffer, column_in_tile() + n, i); });
      });
    }
  }
};

// Sums the rows of `matrix`, in `splits` parts that go to the rows of `sums`. A thread reads its `Pack` columns
// at once. `Lanes` threads lie along a row, and the others split the rows.
template <class T, int Pack, int Lanes, int Ahead, class Matrix, class Sums>
__device__ void sum_rows(unsigned block, unsigned splits, const Matrix& matrix, const Sums& sums) {
  constexpr int kRows = kGemmThreads / Lanes, kWidth = Lanes * Pack;
  const unsigned split = block % splits, slot = threadIdx.x % Lanes * Pack;
  const i64 first_column = i64(block / splits) * kWidth, stride = i64(splits) * kRows;
  const i64 rows = first_column + slot < *matrix.columns ? *matrix.rows : 0;
  const T* const top = matrix.data + (first_column + slot) * *matrix.column_stride;

  Floats<Pack> own = {};
#pragma unroll 1
  for (i64 first = split * kRows + threadIdx.x / Lanes; first < rows; first += Ahead * stride) {
    // A branch around a load would leave only one in flight, and so rows beyond the end read the first one again.
    const auto packets = array<Ahead>([&](int i) {
      const i64 row = first + i * stride;
      return *reinterpret_cast<const Packet<T, Pack>*>(top + (row < rows ? row : first) * *matrix.row_stride);
    });
    repeat<Ahead, Pack>([&](int i, int j) { own[j] += first + i * stride < rows ? float(packets[i].at[j]) : 0.0f; });
  }

  constexpr int kTogether = Lanes < kWarpSize ? kWarpSize : Lanes;  // the threads that leave one row of shares
  const auto shares = reinterpret_cast<float(*)[kWidth]>(shared_memory());
  repeat<Pack>([&](int j) {
    const float share = group_sum<kWarpSize, Lanes>(own[j]);
    if (threadIdx.x % kTogether < Lanes) shares[threadIdx.x / kTogether][slot + j] = share;
  });
  __syncthreads();
  for (int i = threadIdx.x; i < kWidth && first_column + i < *sums.columns; i += kGemmThreads) {
    const float sum = ordered_sum<kGemmThreads / kTogether>(0.0f, [&](int k) { return shares[k][i]; });
    sums.data[split * i64(*sums.columns) + first_column + i] = sum;
  }
}
