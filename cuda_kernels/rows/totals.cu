// outputs[i] = expression(inputs[i]...), where an input may be the sum or the `fold` of many parts.
//
// A team of kTeam threads has one i: a thread, a warp or the whole block. It adds in double, and in a fixed order.
//
// config.h has kThreads, kTeam, kAhead and `expression`, and lists the types of the INPUTS and of the OUTPUTS.
#include "common/fold.cuh"

#include "config.h"

static_assert(kTeam == 1 || kTeam == kWarpSize || kTeam == kThreads);

// Every thread of the block calls this, and the first of each team gets the sum.
__device__ __forceinline__ double team_sum(double x) {
  if constexpr (kTeam == 1) return x;
  x = group_sum<kWarpSize>(x);
  if constexpr (kTeam > kWarpSize) {
    __syncthreads();  // the last sum may still be read
    x = sum_over_warps<kTeam / kWarpSize>(x);
  }
  return x;
}

struct Parts {
  Matrix<float> parts;
  i64 count;

  __device__ float operator[](i64 i) const {
    double sum = 0;
    for (i64 first = threadIdx.x % kTeam; first < count; first += kAhead * kTeam) {
      const auto x = array<kAhead>([&](int k) { return first + k * kTeam < count ? parts(i, first + k * kTeam) : 0; });
      repeat<kAhead>([&](int k) { sum += x[k]; });
    }
    return team_sum(sum);
  }
};

template <class Op>
struct Folded {
  Matrix<float> parts;
  i64 count;

  __device__ float operator[](i64 i) const {
    return fold<Op, kTeam>([&](auto f) {
      for (i64 part = threadIdx.x % kTeam; part < count; part += kTeam) f(parts(i, part));
    });
  }
};

struct Count {
  i64 value;
  __device__ float operator[](i64) const { return value; }
};

// Arguments of several types, one after another.
template <class First, class... Rest>
struct List {
  static constexpr int kSize = 1 + sizeof...(Rest);
  First first;
  List<Rest...> rest;

  template <class F>
  __device__ void each(F f, int k = 0) const {
    f(first, k);
    rest.each(f, k + 1);
  }
};

template <class Last>
struct List<Last> {
  static constexpr int kSize = 1;
  Last last;

  template <class F>
  __device__ void each(F f, int k = 0) const {
    f(last, k);
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    linear_totals(const i64 length, const List<INPUTS> inputs, const List<OUTPUTS> outputs) {
  const i64 i = (i64(blockIdx.x) * kThreads + threadIdx.x) / kTeam;
  if (i >= length) return;
  Floats<List<INPUTS>::kSize> x;
  inputs.each([&](const auto& input, int k) { x[k] = input[i]; });
  const auto y = expression()(x);
  if (threadIdx.x % kTeam == 0) outputs.each([&](auto* output, int k) { output[i] = y[k]; });
}
