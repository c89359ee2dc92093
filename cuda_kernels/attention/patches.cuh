// Images as matrices of [patch, pixel], read and written where they lie.
#pragma once

#include "common/mma.cuh"
#include "common/types.cuh"

// An index made of several dims, given as a size and a stride for each, the outermost first.
template <i64... None>
struct Digits {
  static constexpr int kSize = 1;
  __device__ static i64 offset(unsigned) { return 0; }
};

template <i64 Size, i64 Stride, i64... Inner>
struct Digits<Size, Stride, Inner...> {
  using Rest = Digits<Inner...>;
  static constexpr int kSize = Size * Rest::kSize;
  __device__ static i64 offset(unsigned i) { return i / Rest::kSize * Stride + Rest::offset(i % Rest::kSize); }
};

// A matrix for each image. Outside it, loads give zeros and stores do nothing.
template <class T, class Rows, class Columns>
struct Matrices {
  static constexpr int kRows = Rows::kSize, kColumns = Columns::kSize;

  Strided<T, 1> images;

  __device__ T& operator()(i64 image, int row, int column) const {
    return images.data[image * images.strides[0] + Rows::offset(row) + Columns::offset(column)];
  }

  __device__ Fragment<float> load(i64 image, int m, int n) const {
    Fragment<float> fragment = {};
    each(m, n, [&](int h, int i, int row, int column) { fragment.at[h][i] = float((*this)(image, row, column)); });
    return fragment;
  }

  __device__ void store(i64 image, int m, int n, const Fragment<float>& fragment) const {
    each(m, n, [&](int h, int i, int row, int column) { (*this)(image, row, column) = T(fragment(h, i)); });
  }

 private:
  template <class F>
  __device__ static void each(int m, int n, F f) {
    repeat<2, 4>([&](int h, int i) {
      const int row = m * kFragment + lane_row() + h, column = n * kFragment + lane_column() + i;
      const bool inside = (kRows % kFragment == 0 || row < kRows) && (kColumns % kFragment == 0 || column < kColumns);
      if (inside) f(h, i, row, column);
    });
  }
};

// For a vector whose address may be null, so that one kernel serves with and without it.
template <class T>
__device__ __forceinline__ float element_or(const Vector<T>& vector, i64 i, float absent) {
  return vector.data ? vector[i] : absent;
}
