// The ops of a row program whose rows are pixels. A value of one column has that in all places of a single fragment.
#pragma once

#include "common/fold.cuh"

// One sample's value for each channel in shared memory, or with a `Width` of 1, for all.
template <int Width>
struct Operand {
  float* values;

  // By all threads, before a barrier.
  template <class T>
  __device__ void stage(const Matrix<T>& x, unsigned sample) const {
    const unsigned i = threadIdx.x;
    if (i < fragments_in(Width) * kFragment) values[i] = i < Width ? x(sample, i) : 0;
  }

  __device__ Fragment<float> fragment(int n) const {
    const auto x = reinterpret_cast<const Packet<float, 4>*>(values)[Width == 1 ? 0 : 4 * n + lane() % 4];
    return Fragment<float>::from([&](int, int i) { return x.at[Width == 1 ? 0 : i]; });
  }
};

template <int Width>
__device__ __forceinline__ Fragment<float> fragment_of(const Operand<Width>& x, int, int n) {
  return x.fragment(n);
}

template <int M, int N>
__device__ __forceinline__ Fragment<float> fragment_of(const Tile<float, M, N>& x, int m, int n) {
  return x.at[m][n % N];
}

template <int M, int Width, class F, class... Values>
__device__ __forceinline__ auto map(F expression, const Values&... values) {
  Tile<float, M, fragments_in(Width)> y;
  repeat<fragments_in(Width), M>(
      [&](int n, int m) { y.at[m][n] = pointwise(expression, fragment_of(values, m, n)...)[0]; });
  return y;
}

// One of the reductions in common/columns.cuh, over a pixel's channels.
template <class Reduction, int Width, int M, int N>
__device__ __forceinline__ auto reduce(const Tile<float, M, N>& x) {
  Tile<float, M, 1> y;
  repeat<M, 2>([&](int m, int h) {
    const float total = fold<Reduction, 4>([&](auto f) {
      repeat<N, 4>([&](int n, int i) {
        if ((n + 1) * kFragment <= Width || n * kFragment + lane_column() + i < Width) f(x.at[m][n](h, i));
      });
    });
    repeat<4>([&](int i) { y.at[m][0].at[h][i] = total; });
  });
  return y;
}
