// Stands in for a matrix in global memory of which only sums are wanted. It keeps each fragment's part of them.
#pragma once

#include "common/fold.cuh"

enum class Kept { kNothing, kRows, kColumns };

// `parts` has a row for each sum, `stride` apart, and a place in that row for each fragment that adds to the sum.
template <Kept kept, int Columns>
struct RowSum {
  float* parts;
  i64 stride, rows;

  // All lanes must call this together.
  template <class From>
  __device__ void store(int m, int n, const Fragment<From>& fragment) const {
    const i64 top = i64(m) * kFragment;
    if (top >= rows || n >= fragments_in(Columns)) return;
    const int height = rows - top < kFragment ? rows - top : kFragment;
    const int width = Columns % kFragment ? Columns - n * kFragment : kFragment;
    const auto x = crop(convert<float>(fragment), height, width);

    if constexpr (kept == Kept::kColumns) {
      const auto sums = column_sums(x);
      repeat<4>([&](int i) {
        const int column = lane_column() + i;
        if (lane_row() == 0 && column < width) parts[(n * kFragment + column) * stride + m] = sums(0, i);
      });
    } else if constexpr (kept == Kept::kRows) {
      const auto sums = row_sums(x);
      repeat<2>([&](int h) {
        const int row = lane_row() + h;
        if (lane_column() == 0 && row < height) parts[(top + row) * stride + n] = sums(h, 0);
      });
    } else {
      const auto pairs = array<4>([&](int i) { return x(0, i) + x(1, i); });
      const float sum = group_sum<kWarpSize>((pairs[0] + pairs[1]) + (pairs[2] + pairs[3]));
      constexpr int kPlaces = Columns > kFragment ? 1 : 2;  // `RowSum.shape` in patterns/rows/sinks.py says why
      if (lane() < kPlaces) parts[(i64(m) * fragments_in(Columns) + n) * kPlaces + lane()] = lane() ? 0.0f : sum;
    }
  }
};

// Likewise, for a `fold` of each row.
template <class Op, int Columns>
struct RowFold {
  float* parts;
  i64 rows;

  template <class From>
  __device__ void store(int m, int n, const Fragment<From>& x) const {
    if (n >= fragments_in(Columns)) return;
    repeat<2>([&](int h) {
      const float part = fold<Op, 4>([&](auto f) {
        repeat<4>([&](int i) {
          if (Columns % kFragment == 0 || n * kFragment + lane_column() + i < Columns) f(x(h, i));
        });
      });
      const i64 row = i64(m) * kFragment + lane_row() + h;
      if (lane_column() == 0 && row < rows) parts[row * fragments_in(Columns) + n] = part;
    });
  }
};

// Likewise, for the `moments` of each fragment's rows or columns. Those are whole.
template <Kept kept, int Columns>
struct RowMoments {
  float2* table;
  i64 rows;

  template <class From>
  __device__ void store(int m, int n, const Fragment<From>& fragment) const {
    const i64 top = i64(m) * kFragment;
    if (top >= rows || n >= fragments_in(Columns)) return;
    const auto mean = [](const Fragment<float>& x) {
      const auto sums = kept == Kept::kRows ? row_sums(x) : column_sums(x);
      return Fragment<float>::from([&](int h, int i) { return sums(h, i) / kFragment; });
    };
    const auto x = convert<float>(fragment), means = mean(x);
    const auto distances = Fragment<float>::from([&](int h, int i) { return x(h, i) - means(h, i); });
    const auto variances = mean(distances * distances);

    if constexpr (kept == Kept::kRows) {
      repeat<2>([&](int h) {
        const i64 row = top + lane_row() + h;
        if (lane_column() == 0 && row < rows) table[row * fragments_in(Columns) + n] = {means(h, 0), variances(h, 0)};
      });
    } else {
      repeat<4>([&](int i) {
        const int column = n * kFragment + lane_column() + i;
        if (lane_row() == 0 && column < Columns) table[i64(m) * Columns + column] = {means(0, i), variances(0, i)};
      });
    }
  }
};
