// The factors of a convolution's products. Whoever includes this has defined `Factor` and `kExact`.
#pragma once

#include "common/fragment.cuh"

constexpr int kQuad = sizeof(uint4) / sizeof(Factor);  // the channels in 16 bytes of factors

// The factors value(0), ... value(kQuad - 1).
template <class F>
__device__ __forceinline__ uint4 quad(F value) {
  const auto words = array<4>([&](int i) -> unsigned {
    if constexpr (kSame<Factor, float>) return __float_as_uint(kExact ? value(i) : round_to_tf32(value(i)));
    else return pack<Factor>(value(2 * i), value(2 * i + 1));
  });
  return {words[0], words[1], words[2], words[3]};
}

// N values that are `stride` apart, and zeros in the place of those that are not wanted(k).
template <int N, class T, class F>
__device__ __forceinline__ Array<T, N> gather(const T* address, i64 stride, F wanted) {
  return array<N>([&](int k) {
    asm("" : "+l"(address));  // or each load gets a branch, behind which its address is computed from scratch
    const T value = wanted(k) ? __ldg(address) : T{};
    address += stride;
    return value;
  });
}

// 16 rows of one instruction's factor. With `kExact` it is the sum of two parts, as in common/mma.cuh.
struct MmaFactor {
  unsigned high[4], low[4];

  __device__ static MmaFactor at(const uint4* row) {
    MmaFactor x;
    load_matrices<false>(x.high[0], x.high[1], x.high[2], x.high[3], row);
    return x.split();
  }

  __device__ static MmaFactor of(const uint4& words) { return MmaFactor{{words.x, words.y, words.z, words.w}}.split(); }

  __device__ MmaFactor split() const {
    MmaFactor x = *this;
    repeat<kExact ? 4 : 0>([&](int i) {
      const float whole = __uint_as_float(x.high[i]), high = round_to_tf32(clamp_magnitude(whole, 0x1.fep127f));
      x.high[i] = __float_as_uint(high);
      x.low[i] = __float_as_uint(whole - high);
    });
    return x;
  }
};

// Lane 4 g + t gets the cells g and g + 8, and of each the channels 4 t to 4 t + 3.
__device__ __forceinline__ void multiply_add(Fragment<float>& c, const MmaFactor& cells, const MmaFactor& filters) {
  const auto add = [&](const unsigned(&a)[4], const unsigned(&b)[4]) {
    repeat<2>([&](int j) {
      mma<Factor>(c.at[0][2 * j], c.at[0][2 * j + 1], c.at[1][2 * j], c.at[1][2 * j + 1], a, {b[2 * j], b[2 * j + 1]});
    });
  };
  if constexpr (kExact) {
    add(cells.low, filters.high);
    add(cells.high, filters.low);
  }
  add(cells.high, filters.high);
}
