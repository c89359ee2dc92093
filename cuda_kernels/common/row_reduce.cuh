// Stand in for a matrix in global memory whose rows are reduced to those of a contiguous table, by an index or in groups.
//
// rows/table.cu clears the table before, and finishes it afterwards.
#pragma once

#include "common/lookup.cuh"

// The larger key is that of the more extreme number. NaN has the largest, and no number has 0.
template <class Op>
__device__ __forceinline__ unsigned key_of(float x) {
  const unsigned bits = __float_as_uint(kSame<Op, Max> ? x : -x);
  return isnan(x) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

template <class Op>
__device__ __forceinline__ float number_of(unsigned key) {
  const float x = __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key);
  return kSame<Op, Max> ? x : -x;
}

// Adds N neighbours, whose address is aligned to them all. From sm_90 on, that is one instruction.
template <int N>
__device__ __forceinline__ void add_atomically(float* to, const Array<float, N>& x) {
#if __CUDA_ARCH__ >= 900
  if constexpr (N == 4) return void(atomicAdd(reinterpret_cast<float4*>(to), float4{x[0], x[1], x[2], x[3]}));
  if constexpr (N == 2) return void(atomicAdd(reinterpret_cast<float2*>(to), float2{x[0], x[1]}));
#endif
  repeat<N>([&](int i) { atomicAdd(to + i, x[i]); });
}

// The reverse of a `Lookup`. The table starts as zeros, and gets the sums, or else the keys of the extremes.
template <class Op, int Width, class Places>
struct ByIndex {
  static constexpr int kPack = Width % 4 == 0 ? 4 : Width % 2 == 0 ? 2 : 1;

  float* table;
  i64 height;
  Places places;

  struct Writer {
    float* table;
    TableWalk<Width, kPack, Places> walk;

    template <class From>
    __device__ void store(int m, int n, const Fragment<From>& fragment) const {
      walk.each_packet(m, n, [&](int h, int p, bool inside, i64 place, int column) {
        if (!inside) return;
        float* const first = table + place * Width + column;
        const auto x = array<kPack>([&](int i) { return fragment(h, p * kPack + i); });
        if constexpr (kSame<Op, Sum>) {
          add_atomically(first, x);
        } else {
          repeat<kPack>([&](int i) { atomicMax(reinterpret_cast<unsigned*>(first + i), key_of<Op>(x[i])); });
        }
      });
    }
  };

  __device__ Writer writer() const { return {table, {places, height}}; }
};

// Each `Rows` neighbours become one row of `parts`. That is a power of two up to 16, and it divides the `rows`.
// With `Marks`, it gets kOneMark + 2^i for each of its rows i that is the extreme, or is NaN.
template <class Op, class T, int Width, int Rows, bool Marks>
struct ByGroup {
  static constexpr int kPack = Width % 4 == 0 ? 4 : 1, kOneMark = 1 << kFragment;

  T* parts;
  i64 rows;

  // All lanes must call this together.
  template <class From>
  __device__ void store(int m, int n, const Fragment<From>& x) const {
    repeat<(Rows == 1 ? 2 : 1)>([&](int h) {
      const auto totals = array<4>([&](int i) {
        const float total = over_part<Op>(h, [&](int k) { return x(k, i); });
        if constexpr (!Marks) return total;
        return over_part<Sum>(h, [&](int k) {
          return x(k, i) == total || isnan(x(k, i)) ? float(kOneMark + (1 << (lane_row() + k) % Rows)) : 0.0f;
        });
      });
      const i64 row = i64(m) * kFragment + lane_row() + h;
      repeat<4 / kPack>([&](int p) {
        const int column = n * kFragment + lane_column() + p * kPack;
        Packet<T, kPack> packet;
        repeat<kPack>([&](int i) { packet.at[i] = T(totals[p * kPack + i]); });
        if (row % Rows == 0 && row < rows && column < Width) {
          *reinterpret_cast<Packet<T, kPack>*>(parts + row / Rows * Width + column) = packet;
        }
      });
    });
  }

  // Over the part that has row `h` of the lane's two. Each of its lanes gets the result.
  template <class Combine, class F>
  __device__ static float over_part(int h, F of_row) {
    float total = Rows == 1 ? of_row(h) : Combine::of(of_row(0), of_row(1));
#pragma unroll
    for (int offset = 4; offset < 2 * Rows; offset *= 2) {
      total = Combine::of(total, __shfl_xor_sync(kAllLanes, total, offset));
    }
    return total;
  }
};
