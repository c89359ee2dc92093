// y = (x - mean(x)) / sqrt(variance(x) + eps) along each row, and its derivative. Unless it `Centres`, the mean is
// taken to be zero, which makes it an RMS norm.
//
// The formulas are written once, for rows in any layout. A layout has values, and statistics with a number for each
// row. Its `map(f, ...)` is the value whose elements are f of those of some values and statistics, and
// `map_rows(f, statistic)` the same for a statistic alone. `mean(a)` and `mean_product(a, b)` are statistics.
// All lanes of a warp must make each call together.
#pragma once

#include "common/fragment.cuh"
#include "common/row.cuh"

template <bool Centres, class Layout, class Value, class Statistic>
struct LayerNorm {
  Layout rows;
  Value y;
  Statistic scale;

  template <class Parameter>
  __device__ auto affine(const Parameter& weight, const Parameter& bias) const {
    return rows.map([](float y, float weight, float bias) { return fmaf(y, weight, bias); }, y, weight, bias);
  }

  // From the gradient of y.
  template <class Grad>
  __device__ auto grad_input(const Grad& grad) const {
    const Statistic centre = Centres ? rows.mean(grad) : Statistic{}, along = rows.mean_product(grad, y);
    const auto element = [](float grad, float centre, float along, float y, float scale) {
      return (grad - centre - along * y) * scale;
    };
    return rows.map(element, grad, centre, along, y, scale);
  }

  // These two are from the gradient of `affine`'s result. The weight's is left as each row's terms.
  template <class Grad, class Parameter>
  __device__ auto grad_input(const Grad& grad, const Parameter& weight) const {
    return grad_input(rows.map([](float grad, float weight) { return grad * weight; }, grad, weight));
  }

  template <class Grad>
  __device__ auto grad_weight(const Grad& grad) const {
    return rows.map([](float grad, float y) { return grad * y; }, grad, y);
  }
};

// The variance is summed around the mean, so a large mean costs no digits.
template <bool Centres = true, class Layout, class X>
__device__ __forceinline__ auto layer_norm(const Layout& rows, float eps, const X& x) {
  using Statistic = decltype(rows.mean(x));
  const auto centred = rows.map([](float x, float mean) { return x - mean; }, x, Centres ? rows.mean(x) : Statistic{});
  const auto variance = rows.mean_product(centred, centred);
  auto scale = rows.map_rows([=](float variance) { return rsqrtf(variance + eps); }, variance);
  auto y = rows.map([](float x, float scale) { return x * scale; }, centred, scale);
  return LayerNorm<Centres, Layout, decltype(y), Statistic>{rows, y, scale};
}

// For generated code, in which either pass is a step: y, or given its gradient that of x.
template <class Layout, class X, class... Grad>
__device__ __forceinline__ auto layer_norm_pass(const Layout& rows, float eps, const X& x, const Grad&... grad) {
  if constexpr (sizeof...(Grad) == 0) {
    return layer_norm(rows, eps, x).y;
  } else {
    return layer_norm(rows, eps, x).grad_input(grad...);
  }
}

// The layout of one row in the registers of some neighbouring lanes. A value is a `Part`, whose padding is zero.
template <int Width, int Lanes, int Pack, bool AllPack>
struct LaneRow : RowLayout<Width, Lanes, Pack, AllPack> {
  using Base = RowLayout<Width, Lanes, Pack, AllPack>;
  using Part = typename Base::Part;

  template <class F, class... X>
  __device__ static Part map(F f, const X&... x) {
    Part part;
    repeat<Base::kElements>([&](int e) { part[e] = Base::holds(e) ? f(element(x, e)...) : 0.0f; });
    return part;
  }

  template <class F>
  __device__ static float map_rows(F f, float statistic) {
    return f(statistic);
  }

  __device__ static float mean(const Part& x) {
    float sum = 0.0f;
    repeat<Base::kElements>([&](int e) { sum += x[e]; });
    return group_sum<Lanes>(sum) / Width;
  }

  __device__ static float mean_product(const Part& a, const Part& b) { return Base::dot(a, b) * (1.0f / Width); }

  __device__ static Part add(const Part& a, const Part& b) {
    return map([](float a, float b) { return a + b; }, a, b);
  }

  // A contiguous vector. One that the model lacks has the type void.
  template <class T>
  __device__ static Part parameter(const T* data, float absent) {
    if constexpr (kSame<T, void>) {
      return map([=] { return absent; });
    } else {
      return Base::load(Matrix<T>{data, 0, 1}, 0);
    }
  }

 private:
  __device__ static float element(const Part& value, int e) { return value[e]; }
  __device__ static float element(float statistic, int) { return statistic; }
};

// A number for each of a lane's rows in M fragments.
template <int M>
using RowValues = Array<Floats<2>, M>;

// The layout of M fragments of rows, of which a warp has N fragments of columns. A value is a function from (m, j) to
// a fragment, so that rows which are too wide for the registers are read again at each use.
//
// `column(j)` says which fragment of columns the warp's j-th is, and may be beyond the last. `total(sums)` adds those
// of the warps that have the other columns.
template <int Width, int M, int N, class Column, class Total>
struct FragmentRows {
  Column column;
  Total total;

  template <class F, class... X>
  __device__ static auto map(F f, X... x) {
    return [=](int m, int j) { return apply(f, fragment(x, m, j)...); };
  }

  template <class F>
  __device__ static RowValues<M> map_rows(F f, RowValues<M> statistic) {
    repeat<M, 2>([&](int m, int h) { statistic[m][h] = f(statistic[m][h]); });
    return statistic;
  }

  template <class X>
  __device__ RowValues<M> mean(X x) const {
    const RowValues<M> sums = total(array<M>([&](int m) {
      Fragment<float> sum = {};
      repeat<N>([&](int j) { sum += crop(fragment(x, m, j), kFragment, Width - column(j) * kFragment); });
      sum = row_sums(sum);
      return Floats<2>{{sum(0, 0), sum(1, 0)}};
    }));
    return map_rows([](float sum) { return sum / Width; }, sums);
  }

  template <class A, class B>
  __device__ RowValues<M> mean_product(A a, B b) const {
    return mean([&](int m, int j) { return fragment(a, m, j) * fragment(b, m, j); });
  }

 private:
  template <class X>
  __device__ static Fragment<float> fragment(const X& value, int m, int j) {
    return convert<float>(value(m, j));
  }

  __device__ static Fragment<float> fragment(const RowValues<M>& statistic, int m, int) {
    return Fragment<float>::from([&](int h, int) { return statistic[m][h]; });
  }

  template <class F, class... Fragments>
  __device__ static Fragment<float> apply(F f, const Fragments&... x) {
    return Fragment<float>::from([&](int h, int i) { return f(x(h, i)...); });
  }
};

template <int Width, int M, int N, class Column, class Total>
__device__ __forceinline__ auto fragment_rows(Column column, Total total) {
  return FragmentRows<Width, M, N, Column, Total>{column, total};
}
