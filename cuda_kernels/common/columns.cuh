// Ops that move values along a row, and reduce them there. Each gives fragment n of a result that is `Width` wide.
//
// They read a source by `source(column)`, which gives the lane's two rows. Which columns go where is in tables of bytes,
// one for each column. Word 4 n + i has those of column i of the four lanes that share a row of fragment n. So a warp
// reads a single word at a time, which the compiler folds into the code wherever it knows n.
#pragma once

#include "common/fragment.cuh"

struct Sum {
  __device__ static float neutral() { return -0.0f; }
  __device__ static float of(float a, float b) { return a + b; }
};

struct Prod {
  __device__ static float neutral() { return 1.0f; }
  __device__ static float of(float a, float b) { return a * b; }
};

struct Max {
  __device__ static float neutral() { return __uint_as_float(0xff800000); }
  __device__ static float of(float a, float b) { return max_or_nan(a, b); }
};

struct Min {
  __device__ static float neutral() { return __uint_as_float(0x7f800000); }
  __device__ static float of(float a, float b) { return min_or_nan(a, b); }
};

// The byte of column i of that one of the four lanes.
__device__ __forceinline__ int table_entry(const int* table, int n, int i, int quarter) {
  return __byte_perm(table[4 * n + i], 0, 0x4440 + quarter);
}

// Each column reduces a run of the source's, which are `Step` apart. It has `Least` more of them than `counts` says, and
// `Most` at most. A padding column has a run like the others, so that no lane reads outside the source.
template <class Op, int Width, int Step, int Least, int Most>
struct Reduce {
  const int *starts, *counts;

  template <class Source>
  __device__ Fragment<float> operator()(int n, int, Source source) const {
    // A result of up to four columns is in one lane of the four, and they share its long runs.
    constexpr int kLanes = Width <= 4 && Most >= 8 ? 4 : 1;
    const int quarter = kLanes == 1 ? lane() % 4 : 0, first = kLanes == 1 ? 0 : lane() % 4;
    Fragment<float> y = {};
    repeat<(Width < 4 ? Width : 4)>([&](int i) {
      const int start = table_entry(starts, n, i, quarter);
      const int count = Least + (Least < Most ? table_entry(counts, n, i, quarter) : 0);
      Floats<2> total = {{Op::neutral(), Op::neutral()}};
#pragma unroll 8
      for (int round = 0; round < ceil_div(Most, kLanes); ++round) {
        const int k = round * kLanes + first;
        const bool inside = (Least == Most && Most % kLanes == 0) || k < count;
        const Floats<2> x = inside ? source(start + k * Step) : Floats<2>{{Op::neutral(), Op::neutral()}};
        repeat<2>([&](int h) { total[h] = Op::of(total[h], x[h]); });
      }
      repeat<2>([&](int h) {
#pragma unroll
        for (int offset = 1; offset < kLanes; offset *= 2) {
          total[h] = Op::of(total[h], __shfl_xor_sync(kAllLanes, total[h], offset));
        }
        y.at[h][i] = total[h];
      });
    });
    return y;
  }
};

inline __device__ __noinline__ void fail_on_index() { assert(!"index out of bounds"); }

// An index that is out of range fails the launch as in PyTorch's kernels, unless it is in a padding row.
template <int Size>
struct IndexCheck {
  bool failed[2] = {};

  // For the lane's row h.
  __device__ int operator()(float index, int h) {
    const unsigned place = __float2int_rz(index);  // which saturates
    failed[h] |= place >= Size;
    return min(place, Size - 1u);
  }

  __device__ void finish(int rows) const {
    if ((failed[0] && lane_row() < rows) || (failed[1] && lane_row() + 1 < rows)) fail_on_index();
  }
};

// y[c] = source[starts[c] + Step index[c]], with an index below `Size`. The fragment has `rows` rows that count.
template <int Width, int Step, int Size>
struct Gather {
  const int* starts;

  template <class Source, class Index>
  __device__ Fragment<float> operator()(int n, int rows, Source source, Index index) const {
    Fragment<float> y = {};
    IndexCheck<Size> checked;
    repeat<(Width < 4 ? Width : 4)>([&](int i) {
      const int column = n * kFragment + lane_column() + i, start = table_entry(starts, n, i, lane() % 4);
      const Floats<2> places = index(column < Width ? column : 0);
      repeat<2>([&](int h) { y.at[h][i] = source(start + Step * checked(places[h], h))[h]; });
    });
    checked.finish(rows);
    return y;
  }
};

// The reverse: each of the source's `Terms` columns is added to the one that a gather would take it from, in order.
template <int Terms, int Step, int Size>
struct Scatter {
  const int* starts;

  template <class Source, class Index>
  __device__ Fragment<float> operator()(int n, int rows, Source source, Index index) const {
    Fragment<float> y = {};
    IndexCheck<Size> checked;
#pragma unroll 4
    for (int k = 0; k < Terms; ++k) {
      const int start = table_entry(starts, k / kFragment, k % 4, k % kFragment / 4) - n * kFragment - lane_column();
      const Floats<2> x = source(k), places = index(k);
      repeat<2>([&](int h) {
        const int target = start + Step * checked(places[h], h);
        repeat<4>([&](int i) { y.at[h][i] += target == i ? x[h] : 0.0f; });
      });
    }
    checked.finish(rows);
    return y;
  }
};

// Fragment m of a matrix's rows, as a source.
template <class Matrix>
__device__ __forceinline__ auto columns_of(const Matrix& matrix, int m) {
  return [&matrix, m](int column) { return matrix.pair(m, column); };
}
