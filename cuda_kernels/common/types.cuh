// The types that all kernels share. Arithmetic is in float, whatever the type in memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using i64 = long long;

constexpr int kWarpSize = 32;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

// Values in registers. Index them with constants only, or they move to local memory.
template <int N>
struct Floats {
  float at[N];
  __device__ float& operator[](int i) { return at[i]; }
  __device__ const float& operator[](int i) const { return at[i]; }
};

// N neighbours in memory that one instruction moves.
template <class T, int N>
struct alignas(sizeof(T) * N) Packet {
  T at[N];
};

// 1 / x by a Newton step. A division takes the same step behind a branch, which keeps elements from interleaving.
__device__ __forceinline__ float reciprocal(float x) {
  float guess;
  asm("rcp.approx.f32 %0, %1;" : "=f"(guess) : "f"(x));
  const float refined = fmaf(fmaf(-x, guess, 1.0f), guess, guess);
  return isnan(refined) ? guess : refined;  // as for 0 and infinity
}

// The reciprocal is within one ulp. The quarters keep the instruction from flushing a subnormal result to zero.
__device__ __forceinline__ float sigmoid(float x) {
  float four_times;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(four_times) : "f"(fmaf(expf(-x), 0.25f, 0.25f)));
  return 0.25f * four_times;
}

// As in PyTorch, and unlike fmaxf and fminf, these give NaN if either operand is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

__device__ __forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
