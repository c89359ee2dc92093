// Products of fragments on the tensor cores: c(m, n) += a(m, k) b(n, k), summed in float.
//
// A precision is the type that the factors are cast to: __half, __nv_bfloat16, Tf32, or a Split for all of float32.
// A chain may also multiply in float itself, on the plain cores.
// Casting costs about as much as multiplying, so cast a factor once and use it several times.
#pragma once

#include "common/fragment.cuh"

// The sizes are those that an element takes in shared memory.
struct Tf32 {
  char bytes[4];
};

template <class Low>
struct Split {
  char bytes[sizeof(float) + sizeof(Low)];
};

template <class>
constexpr bool kIsSplit = false;
template <class Low>
constexpr bool kIsSplit<Split<Low>> = true;

// Which factor a fragment is loaded for. That changes only the order of its registers, and so spares some moves.
enum class Side { kLeft, kRight };

// A factor is cut to ten bits of mantissa, which makes it 0.72 * 2^-11 smaller on average.
// Scaling makes up for that in less time than rounding takes, and leaves a number that has only ten bits as it is.
template <>
struct Fragment<Tf32> {
  static constexpr float kScale = 0x1.0017p0f;

  Fragment<float> scaled;

  template <class F>
  __device__ static Fragment from(F element) {
    return {Fragment<float>::from([&](int h, int i) { return element(h, i) * kScale; })};
  }

  __device__ float operator()(int h, int i) const { return scaled(h, i) * (1 / kScale); }

  // PTX leaves it to the hardware whether the tensor cores cut the other bits off or round them.
  __device__ Fragment<float> cut() const {
    return Fragment<float>::from(
        [&](int h, int i) { return __uint_as_float(__float_as_uint(scaled(h, i)) & ~0x1fffu); });
  }
};

// x = high + low, and a b = high(a) high(b) + low(a) high(b) + high(a) low(b). The last two terms are 2^-11 of the
// first, and are multiplied in `Low`. With float, the product is about as exact as float32. With bfloat16, it takes two
// thirds of the time, and its relative error is below 1e-6.
//
// Only `low` can be infinite or NaN, which keeps an infinity from turning into NaN.
template <class Low>
struct Fragment<Split<Low>> {
  Fragment<float> high;
  Fragment<Low> low, short_high;

  __device__ static Fragment of(const Fragment<float>& high, const Fragment<Low>& low) {
    return {high, low, convert<Low>(high)};
  }

  template <class F>
  __device__ static Fragment from(F element) {
    constexpr float kLargestBfloat16 = 0x1.fep127f;
    const auto finite = [&](int h, int i) { return clamp_magnitude(element(h, i), kLargestBfloat16); };
    const auto high = Fragment<float>::from([&](int h, int i) { return round_to_tf32(finite(h, i)); });
    return of(high, Fragment<Low>::from([&](int h, int i) { return element(h, i) - high(h, i); }));
  }

  __device__ float operator()(int h, int i) const { return high(h, i) + low(h, i); }
};

template <class T>
__device__ __forceinline__ void multiply_add(Fragment<float>& c, const Fragment<T>& a, const Fragment<T>& b) {
  const auto& x = a.words;
  repeat<2>([&](int j) {
    mma<T>(c.at[0][j], c.at[0][j + 2], c.at[1][j], c.at[1][j + 2], {x[0][0], x[1][0], x[0][1], x[1][1]}, b.words[j]);
  });
}

// Over one half of the terms. Of each mantissa, only the upper ten bits are sure to count.
__device__ __forceinline__ void multiply_add(Fragment<float>& c, const Fragment<float>& a, const Fragment<float>& b,
                                             int half) {
  const auto x = [&](int h, int i) { return __float_as_uint(a(h, 2 * half + i)); };
  const auto y = [&](int h, int i) { return __float_as_uint(b(h, 2 * half + i)); };
  repeat<2>([&](int j) {
    mma<float>(c.at[0][j], c.at[0][j + 2], c.at[1][j], c.at[1][j + 2], {x(0, 0), x(1, 0), x(0, 1), x(1, 1)},
               {y(j, 0), y(j, 1)});
  });
}

__device__ __forceinline__ void multiply_add(Fragment<float>& c, const Fragment<float>& a, const Fragment<float>& b) {
  repeat<2>([&](int half) { multiply_add(c, a, b, half); });
}

__device__ __forceinline__ void multiply_add(Fragment<float>& c, const Fragment<Tf32>& a, const Fragment<Tf32>& b) {
  multiply_add(c, a.cut(), b.cut());
}

template <class Low>
__device__ __forceinline__ void multiply_add(Fragment<float>& c, const Fragment<Split<Low>>& a,
                                             const Fragment<Split<Low>>& b) {
  multiply_add(c, a.low, b.short_high);
  multiply_add(c, a.short_high, b.low);
  multiply_add(c, a.high, b.high);
}

// The tensor cores round their sums toward zero, which adds up. So they sum only a few fragments of Split products.
template <class Precision, int Fragments>
constexpr bool kIsShortSum = kSame<Precision, Split<__nv_bfloat16>> && Fragments <= 4;

// A sum of products in several parts, so that one instruction seldom waits for another.
template <class Precision>
struct SumsApart;

// How the small terms are rounded does not matter. The tensor cores sum the large ones of only two fragments.
template <>
struct SumsApart<Split<float>> {
  Fragment<float> small[2], large, latest;

  __device__ void add(int k, const Fragment<Split<float>>& a, const Fragment<Split<float>>& b) {
    repeat<2>([&](int half) {
      multiply_add(latest, a.high, b.high, half);
      multiply_add(small[0], a.low, b.high, half);
      multiply_add(small[1], a.high, b.low, half);
    });
    if (k % 2 == 0) return;
    large += latest;
    latest = {};
  }

  __device__ Fragment<float> total() const {
    return Fragment<float>::from(
        [&](int h, int i) { return large(h, i) + (latest(h, i) + (small[0](h, i) + small[1](h, i))); });
  }
};

template <>
struct SumsApart<Tf32> {
  Fragment<float> halves[2];

  __device__ void add(int, const Fragment<Tf32>& a, const Fragment<Tf32>& b) {
    repeat<2>([&](int half) { multiply_add(halves[half], a.cut(), b.cut(), half); });
  }

  __device__ Fragment<float> total() const {
    return Fragment<float>::from([&](int h, int i) { return halves[0](h, i) + halves[1](h, i); });
  }
};

template <class Precision>
constexpr bool kCanSumApart = kSame<Precision, Tf32> || kSame<Precision, Split<float>>;

// c += a b on the plain cores. `b(n, row, k)` gives a fragment's 2 x 2 elements from that row and column on.
// A lane has a quarter of the terms of its two rows of a, and fetches the others a quarter at a time.
template <int M, int N, class B>
__device__ __forceinline__ void multiply_add_plainly(Tile<float, M, N>& c, const Array<Fragment<float>, M>& a, B b) {
#pragma unroll 1  // or the code outgrows the instruction cache
  for (int quarter = 0; quarter < 4; ++quarter) {
    const auto left = array<M>([&](int m) {
      return Fragment<float>::from([&](int h, int k) { return __shfl_sync(kAllLanes, a[m](h, k), quarter, 4); });
    });
    repeat<N>([&](int n) {
      repeat<2, 2>([&](int rows, int terms) {
        const auto right = b(n, lane_column() + 2 * rows, 4 * quarter + 2 * terms);
        repeat<2, 2>([&](int i, int k) {
          repeat<M, 2>([&](int m, int h) {
            c.at[m][n].at[h][2 * rows + i] += left[m](h, 2 * terms + k) * right[2 * i + k];
          });
        });
      });
    });
  }
}

// The same for the first few `Terms`, one after another, with both factors in registers.
template <int Terms, int M, int N>
__device__ __forceinline__ void multiply_add_few(Tile<float, M, N>& c, const Array<Fragment<float>, M>& a,
                                                 const Array<Fragment<float>, N>& b) {
  repeat<Terms>([&](int k) {
    const auto term = [k](const Fragment<float>& x, int even_row, int h) {
      return __shfl_sync(kAllLanes, x(h, k % 4), 2 * even_row + k / 4);
    };
    const auto left = array<2 * M>([&](int i) { return term(a[i / 2], lane_row(), i % 2); });
    repeat<N, 4>([&](int n, int i) {
      const float right = term(b[n], lane_column() + i / 2 * 2, i % 2);
      repeat<M, 2>([&](int m, int h) { c.at[m][n].at[h][i] += left[2 * m + h] * right; });
    });
  });
}

// c += a b over one fragment of k, where a(m) and b(n) give the fragments. Those of the shorter side stay in registers.
// Unless the sum is `Short`, each Split product starts from nothing and is then added to c.
template <class Precision, bool Short = false, int M, int N, class A, class B>
__device__ __forceinline__ void multiply_add(Tile<float, M, N>& c, A a, B b) {
  const auto left = [&](int m) { return convert<Precision>(a(m)); };
  const auto right = [&](int n) { return convert<Precision>(b(n)); };
  Tile<float, M, N> sums = c;  // a local copy compiles faster
  const auto add = [&](int m, int n, const Fragment<Precision>& x, const Fragment<Precision>& y) {
    if constexpr (kIsSplit<Precision> && !Short) {
      Fragment<float> product = {};
      multiply_add(product, x, y);
      sums.at[m][n] += product;
    } else {
      multiply_add(sums.at[m][n], x, y);
    }
  };
  if constexpr (M <= N) {
    const auto held = array<M>(left);
    repeat<N>([&](int n) {
      const auto factor = right(n);
      repeat<M>([&](int m) { add(m, n, held[m], factor); });
    });
  } else {
    const auto held = array<N>(right);
    repeat<M>([&](int m) {
      const auto factor = left(m);
      repeat<N>([&](int n) { add(m, n, factor, held[n]); });
    });
  }
  c = sums;
}
