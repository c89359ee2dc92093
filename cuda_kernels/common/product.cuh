// Products of blocks on the tensor cores: c(m, n) += a(m, k) b(n, k), summed in float.
//
// A precision is __half, __nv_bfloat16, Tf32, or float for the full precision of float32.
#pragma once

#include "common/block.cuh"

struct Tf32;

// Which factor a block is loaded for. That changes only the order of its registers, and so spares some moves.
enum class Side { kLeft, kRight };

// A block that is cast to a precision. Casting costs more than multiplying, so use each factor several times.
template <class Precision>
struct Factor {
  Block<Precision> block;

  Factor() = default;
  template <class T>
  __device__ Factor(const Block<T>& x) : block(convert<Precision>(x)) {}
};

// The tensor cores cut off all but ten bits of the mantissa, which makes a number 0.72 * 2^-11 smaller on average.
// Scaling makes up for that in less time than rounding takes, and leaves a number that has only ten bits as it is.
template <>
struct Factor<Tf32> {
  Block<float> block;

  Factor() = default;
  template <class T>
  __device__ Factor(const Block<T>& x) : block(Block<float>::from([&](int h, int i) { return x(h, i) * 0x1.0017p0f; })) {}
};

// x = high + low, and a b = high(a) high(b) + low(a) b + a low(b). The last two terms are 2^-11 of the first, so
// bfloat16 is enough for them, and they cost as much together as one more product in TF32. The relative error is
// below 1e-6. Only `low` can be infinite or NaN, which keeps an infinity from turning into NaN.
template <>
struct Factor<float> {
  Factor<Tf32> high;
  Factor<__nv_bfloat16> low, whole;

  Factor() = default;
  template <class T>
  __device__ Factor(const Block<T>& x) {
    constexpr float kLargestBfloat16 = 0x1.fep127f;
    const auto finite = Block<float>::from([&](int h, int i) { return clamp_magnitude(x(h, i), kLargestBfloat16); });
    high.block = Block<float>::from([&](int h, int i) { return round_to_tf32(finite(h, i)); });
    whole = finite;
    low = Block<float>::from([&](int h, int i) { return x(h, i) - high.block(h, i); });
  }
};

template <class T>
__device__ __forceinline__ void multiply_add(Block<float>& c, const Factor<T>& a, const Factor<T>& b) {
  const auto& x = a.block.words;
  repeat<2>([&](int j) {
    mma<T>(c.at[0][j], c.at[0][j + 2], c.at[1][j], c.at[1][j + 2], {x[0][0], x[1][0], x[0][1], x[1][1]}, b.block.words[j]);
  });
}

__device__ __forceinline__ void multiply_add(Block<float>& c, const Factor<Tf32>& a, const Factor<Tf32>& b) {
  const auto x = [&](int h, int i) { return __float_as_uint(a.block(h, i)); };
  const auto y = [&](int h, int i) { return __float_as_uint(b.block(h, i)); };
  repeat<2, 2>([&](int half, int j) {
    const int i = 2 * half;
    mma<float>(c.at[0][j], c.at[0][j + 2], c.at[1][j], c.at[1][j + 2], {x(0, i), x(1, i), x(0, i + 1), x(1, i + 1)},
               {y(j, i), y(j, i + 1)});
  });
}

// The tensor cores round their sums toward zero, which adds up over a long sum. So each product starts from nothing.
__device__ __forceinline__ void multiply_add(Block<float>& c, const Factor<float>& a, const Factor<float>& b) {
  Block<float> product = {};
  multiply_add(product, a.low, b.whole);
  multiply_add(product, a.whole, b.low);
  multiply_add(product, a.high, b.high);
  c += product;
}

// c += a b over `Depth` blocks of k, where a(m, k) and b(n, k) load blocks. Those of b are all asked for first.
template <class Precision, int Depth, int M, int N, class A, class B>
__device__ __forceinline__ void multiply_add(Tile<float, M, N>& c, A a, B b) {
  decltype(b(0, 0)) loaded[Depth][N];
  repeat<Depth, N>([&](int k, int n) { loaded[k][n] = b(n, k); });
  Tile<float, M, N> sums = c;  // a local copy compiles faster
  repeat<Depth>([&](int k) {
    Factor<Precision> left[M];
    repeat<M>([&](int m) { left[m] = a(m, k); });
    repeat<N>([&](int n) {
      const Factor<Precision> right = loaded[k][n];
      repeat<M>([&](int m) { multiply_add(sums.at[m][n], left[m], right); });
    });
  });
  c = sums;
}
