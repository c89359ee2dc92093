// A layer norm without its weight and bias, on M fragments of rows of which a warp has N fragments of columns.
#pragma once

#include "common/fragment.cuh"

// For each of a lane's rows.
template <int M>
using RowValues = Array<Floats<2>, M>;

// `column(j)` says which fragment of columns the warp's j-th is, and may be beyond the last. `total(sums)` adds those
// of the warps that have the other columns. x and grad are functions from (m, j) to a fragment. All lanes call it
// together.
template <int Width, int M, int N, class Column, class Total>
struct RowNorm {
  Column column;
  Total total;

  // A function like x. The variance is summed around the mean, so a large mean costs no digits.
  template <class X>
  __device__ auto operator()(float eps, X x) const {
    return standardised(eps, x).y;
  }

  // The same for the gradient of x.
  template <class X, class Grad>
  __device__ auto operator()(float eps, X x, Grad grad) const {
    const auto norm = standardised(eps, x);
    const auto centre = means([&](int m, int j) { return convert<float>(grad(m, j)); });
    const auto along = means([&](int m, int j) { return convert<float>(grad(m, j)) * norm.y(m, j); });
    return [=](int m, int j) {
      const Fragment<float> given = convert<float>(grad(m, j)), y = norm.y(m, j);
      return Fragment<float>::from(
          [&](int h, int i) { return (given(h, i) - centre[m][h] - along[m][h] * y(h, i)) * norm.scale[m][h]; });
    };
  }

 private:
  template <class Y>
  struct Standardised {
    Y y;
    RowValues<M> scale;
  };

  template <class X>
  __device__ auto standardised(float eps, X x) const {
    const auto mean = means([&](int m, int j) { return convert<float>(x(m, j)); });
    const auto centred = [=](int m, int j) {
      const auto fragment = x(m, j);
      return Fragment<float>::from([&](int h, int i) { return fragment(h, i) - mean[m][h]; });
    };
    auto scale = means([&](int m, int j) { return centred(m, j) * centred(m, j); });
    repeat<M, 2>([&](int m, int h) { scale[m][h] = rsqrtf(scale[m][h] + eps); });
    const auto y = [=](int m, int j) {
      return centred(m, j) * Fragment<float>::from([&](int h, int) { return scale[m][h]; });
    };
    return Standardised<decltype(y)>{y, scale};
  }

  template <class F>
  __device__ RowValues<M> means(F fragment) const {
    RowValues<M> sums = total(array<M>([&](int m) {
      Fragment<float> sum = {};
      repeat<N>([&](int j) { sum += crop(fragment(m, j), kFragment, Width - column(j) * kFragment); });
      sum = row_sums(sum);
      return Floats<2>{{sum(0, 0), sum(1, 0)}};
    }));
    repeat<M, 2>([&](int m, int h) { sums[m][h] /= Width; });
    return sums;
  }
};

template <int Width, int M, int N, class Column, class Total>
__device__ __forceinline__ auto row_norm(Column column, Total total) {
  return RowNorm<Width, M, N, Column, Total>{column, total};
}
