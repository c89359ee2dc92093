// Fragments of 16 x 16 values in the registers of a warp, and the pointwise work on them.
//
// Lane 4 g + t holds rows 2 g and 2 g + 1, and of each the columns 4 t to 4 t + 3. This is mma.sync's layout with the
// rows and columns renumbered. It serves both factors of a product and its result alike, so that a result is the
// next product's factor with no shuffle, and a lane's part of a row is one access to memory.
#pragma once

#include "common/array.cuh"
#include "common/ptx.cuh"
#include "common/warp.cuh"

constexpr int kFragment = 16;

constexpr int fragments_in(int size) { return ceil_div(size, kFragment); }

__device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int lane_row() { return lane() / 4 * 2; }
__device__ __forceinline__ int lane_column() { return lane() % 4 * 4; }

// A fragment of 16-bit values. Element (h, i) is in the lane's row h and column i.
template <class T>
struct Fragment {
  unsigned words[2][2];  // word (h, j) holds the elements (h, j) and (h, j + 2)

  // The fragment whose elements are the floats element(h, i), rounded.
  template <class F>
  __device__ static Fragment from(F element) {
    Fragment fragment;
    repeat<2, 2>([&](int h, int j) { fragment.words[h][j] = pack<T>(element(h, j), element(h, j + 2)); });
    return fragment;
  }

  __device__ unsigned short bits(int h, int i) const { return words[h][i % 2] >> (i / 2 * 16); }

  __device__ float operator()(int h, int i) const {
    if constexpr (kSame<T, __half>) return __half2float(__ushort_as_half(bits(h, i)));
    return __uint_as_float(i < 2 ? words[h][i] << 16 : words[h][i - 2] & 0xffff0000);
  }
};

template <>
struct Fragment<float> {
  float at[2][4];

  template <class F>
  __device__ static Fragment from(F element) {
    Fragment fragment;
    repeat<2, 4>([&](int h, int i) { fragment.at[h][i] = element(h, i); });
    return fragment;
  }

  __device__ float operator()(int h, int i) const { return at[h][i]; }

  __device__ void operator+=(const Fragment& other) {
    repeat<2, 4>([&](int h, int i) { at[h][i] += other.at[h][i]; });
  }

  __device__ Fragment operator*(const Fragment& other) const {
    return from([&](int h, int i) { return at[h][i] * other.at[h][i]; });
  }
};

template <class To, class From>
__device__ __forceinline__ Fragment<To> convert(const Fragment<From>& fragment) {
  if constexpr (kSame<To, From>) {
    return fragment;
  } else {
    return Fragment<To>::from(fragment);
  }
}

// M x N fragments.
template <class T, int M, int N>
struct Tile {
  Fragment<T> at[M][N];

  __device__ void operator+=(const Tile& other) {
    repeat<M, N>([&](int m, int n) { at[m][n] += other.at[m][n]; });
  }
};

// Whether a printed expression of that many inputs has a sine or a cosine.
template <class F, int Inputs, class = void>
constexpr bool kHasAngles = false;
template <class F, int Inputs>
constexpr bool kHasAngles<F, Inputs, decltype(void((*static_cast<F*>(nullptr))(Floats<Inputs>{}, AnyAngles{})))> = true;

// An epilogue: applies a printed expression to each element, and gives a fragment for each of its outputs.
template <class F, class... T>
__device__ __forceinline__ auto pointwise(F expression, const Fragment<T>&... inputs) {
  constexpr int kOutputs = sizeof(expression(Floats<sizeof...(T)>{})) / sizeof(float);
  Array<Fragment<float>, kOutputs> outputs;
  const auto compute = [&](auto&&... angles) {
    repeat<2, 4>([&](int h, int i) {
      const auto results = expression(Floats<sizeof...(T)>{{inputs(h, i)...}}, angles...);
      repeat<kOutputs>([&](int k) { outputs[k].at[h][i] = results[k]; });
    });
  };
  if constexpr (kHasAngles<F, sizeof...(T)>) {
    SmallAngles small;
    compute(small);
    if (__builtin_expect(!small.are_right(), 0)) compute(AnyAngles{});
  } else {
    compute();
  }
  return outputs;
}

// An expression of which a kernel has only one copy, which it calls for each fragment. That keeps its code short.
template <class F>
struct Outlined {
  F expression;
};

template <class F>
__device__ Outlined<F> outlined(F expression) {
  return {expression};
}

template <class F, class... T>
__device__ __noinline__ auto pointwise(Outlined<F> f, const Fragment<T>... inputs) {
  return pointwise(f.expression, inputs...);
}

template <class F, int M, int N, class... T>
__device__ __forceinline__ auto pointwise(F expression, const Tile<T, M, N>&... inputs) {
  constexpr int kOutputs = sizeof(pointwise(expression, inputs.at[0][0]...)) / sizeof(Fragment<float>);
  Array<Tile<float, M, N>, kOutputs> outputs;
  repeat<M, N>([&](int m, int n) {
    const auto results = pointwise(expression, inputs.at[m][n]...);
    repeat<kOutputs>([&](int k) { outputs[k].at[m][n] = results[k]; });
  });
  return outputs;
}

// Zeros all but the first `rows` rows and `columns` columns. Either may be below 0 or above 16.
__device__ __forceinline__ Fragment<float> crop(const Fragment<float>& fragment, int rows, int columns) {
  return Fragment<float>::from([&](int h, int i) {
    const bool inside =
        (rows >= kFragment || lane_row() + h < rows) && (columns >= kFragment || lane_column() + i < columns);
    return inside ? fragment(h, i) : 0.0f;
  });
}

// The sum of each row or each column, in all of its places.
__device__ __forceinline__ Fragment<float> row_sums(const Fragment<float>& x) {
  Floats<2> sums;
  repeat<2>([&](int h) { sums[h] = group_sum<4>((x(h, 0) + x(h, 1)) + (x(h, 2) + x(h, 3))); });
  return Fragment<float>::from([&](int h, int) { return sums[h]; });
}

__device__ __forceinline__ Fragment<float> column_sums(const Fragment<float>& x) {
  Floats<4> sums;
  repeat<4>([&](int i) { sums[i] = group_sum<kWarpSize, 4>(x(0, i) + x(1, i)); });
  return Fragment<float>::from([&](int, int i) { return sums[i]; });
}
