// Writes each element of a table that rows are reduced to. common/row_reduce.cuh does the reducing.
//
// config.h has kThreads, kRounds for the elements of a thread, the type of the `Output`, and the `Element`: one of these.
#include "common/row_reduce.cuh"

struct Cleared {
  __device__ static float of(const float*, i64, float) { return 0.0f; }
};

// An element that no row has reached gets the `empty` value.
template <class Op>
struct FromKeys {
  __device__ static float of(const float* keys, i64 i, float empty) {
    const unsigned key = __float_as_uint(keys[i]);
    return key ? number_of<Op>(key) : empty;
  }
};

// Each row of the table has `Parts` rows, which are reduced in a fixed order.
template <class Op, int Width, int Parts>
struct FromParts {
  static constexpr int kAhead = Parts < 8 ? Parts : 8;

  __device__ static float of(const float* parts, i64 i, float) {
    const float* const top = parts + i / Width * Parts * Width + i % Width;
    auto totals = array<kAhead>([&](int k) { return top[i64(k) * Width]; });
#pragma unroll 1
    for (int first = kAhead; first < Parts; first += kAhead) {
      const auto x = array<kAhead>([&](int k) { return first + k < Parts ? top[i64(first + k) * Width] : Op::neutral(); });
      repeat<kAhead>([&](int k) { totals[k] = Op::of(totals[k], x[k]); });
    }
    repeat<kAhead - 1>([&](int k) { totals[0] = Op::of(totals[0], totals[k + 1]); });
    return totals[0];
  }
};

#include "config.h"

extern "C" __global__ void __launch_bounds__(kThreads)
    linear_table(const i64 count, const float* from, Output* table, const double empty) {
  const auto index = [](int round) { return (i64(blockIdx.x) * kRounds + round) * kThreads + threadIdx.x; };
  const auto x = array<kRounds>([&](int k) { return index(k) < count ? Element::of(from, index(k), empty) : 0.0f; });
  repeat<kRounds>([&](int k) {
    if (index(k) < count) table[index(k)] = Output(x[k]);
  });
}
