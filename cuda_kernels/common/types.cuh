// The types that all kernels share. Arithmetic is in float, whatever the type in memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

using i64 = long long;
using u64 = unsigned long long;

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

// A tensor of any layout as a kernel argument: its address, and then a stride for each dim. Strides count elements, and
// are zero along a broadcast dim. In Python, `Config.strided` adds the fields.
//
// With a const T, nothing may write the tensor while the kernel runs. With void, the tensor is absent.
template <class T, int Dims>
struct Strided {
  T* data;
  i64 strides[Dims];

  // Indices that are left out at the end are zero.
  template <class... Index>
  __device__ T* address(Index... index) const {
    static_assert(sizeof...(Index) <= Dims);
    T* element = data;
    int dim = 0;
    ((element += index * strides[dim++]), ...);
    return element;
  }

  template <class... Index>
  __device__ float operator()(Index... index) const {
    static_assert(sizeof...(Index) == Dims);
    if constexpr (kSame<T, const T>) {
      return float(__ldg(address(index...)));
    } else {
      return float(*address(index...));
    }
  }

  __device__ float operator[](i64 i) const { return (*this)(i); }

  // For a vector that may be absent.
  __device__ float get(i64 i, float otherwise) const {
    if constexpr (!kAbsent) otherwise = (*this)(i);
    return otherwise;
  }

  __device__ void set(i64 i, float x) const {
    if constexpr (!kAbsent) *address(i) = T(x);
  }

  // Whether every row of a matrix can be read as packets of N.
  template <int N>
  __device__ bool packs() const {
    static_assert(Dims == 2);
    return strides[1] == 1 && strides[0] % N == 0 && reinterpret_cast<size_t>(data) % sizeof(Packet<T, N>) == 0;
  }

 private:
  static constexpr bool kAbsent = kSame<const T, const void>;
};

template <class T>
using Vector = Strided<const T, 1>;

template <class T>
using Matrix = Strided<const T, 2>;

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

// From this angle on, sinf and cosf spend 80 instructions. In unrolled code those would overflow the instruction cache
// even if they never ran, so one copy serves all elements.
constexpr float kLargeAngle = 105615.0f;
inline __device__ __noinline__ float wave_of_any(float x, bool shifted) { return shifted ? cosf(x) : sinf(x); }

// Each of these three gives sin(x), or if `shifted` cos(x).
struct AnyAngles {
  __device__ float operator()(float x, bool shifted) const { return wave_of_any(x, shifted); }
};

// Within 1.6 ulp and without a branch, so that elements interleave. The results count only if `are_right` afterwards.
struct SmallAngles {
  float largest = 0.0f;

  __device__ bool are_right() const { return largest < kLargeAngle; }

  __device__ float operator()(float x, bool shifted) {
    largest = fmaxf(largest, fabsf(x));
    constexpr float kRounder = 0x1.8p23f;  // which leaves the nearest integer in the low bits of a sum
    const float rounded = fmaf(x, 0x1.45f306p-1f, kRounder), turns = rounded - kRounder;
    const unsigned quarter = __float_as_uint(rounded) + shifted;
    // x - turns pi / 2, with three floats for pi / 2, and then minimax polynomials.
    const float r = fmaf(turns, 0x1.ee59dap-50f, fmaf(turns, 0x1.777a5cp-25f, fmaf(turns, -0x1.921fb6p0f, x)));
    const float s = r * r;
    const float odd = fmaf(fmaf(-0x1.990238p-13f, s, 0x1.11067ap-7f), s, -0x1.555544p-3f);
    const float even = fmaf(fmaf(fmaf(0x1.99af98p-16f, s, -0x1.6c0b62p-10f), s, 0x1.555548p-5f), s, -0.5f);
    const float y = quarter & 1 ? fmaf(even, s, 1.0f) : fmaf(r * s, odd, r);
    return __uint_as_float(__float_as_uint(y) ^ (quarter & 2) << 30);
  }
};

struct EachAngle {
  __device__ float operator()(float x, bool shifted) const {
    return fabsf(x) >= kLargeAngle ? wave_of_any(x, shifted) : SmallAngles()(x, shifted);
  }
};

template <class Angles = EachAngle>
__device__ __forceinline__ float wave(float x, bool shifted, Angles&& angles = {}) {
  return angles(x, shifted);
}

// With the sign of the divisor, as in Python.
__device__ __forceinline__ float floored_remainder(float x, float divisor) {
  const float rest = fmodf(x, divisor);
  return rest != 0.0f && (rest < 0.0f) != (divisor < 0.0f) ? rest + divisor : rest;
}

// The gamma functions are long, so one copy of each serves all elements too.
inline __device__ __noinline__ float log_gamma(float x) { return lgammaf(x); }

constexpr float kPi = 3.14159265358979f;
constexpr float kAsymptotic = 8.0f;  // from which on four terms of the series in 1 / x^2 are exact

// A negative x is reflected, and a small one raised by digamma(x) = digamma(x + 1) - 1 / x.
inline __device__ __noinline__ float digamma(float x) {
  float sum = 0.0f;
  if (x < 0.0f) {
    const float fraction = x - rintf(x);
    if (fraction == 0.0f) return nanf("");
    sum = -kPi * cospif(fraction) / sinpif(fraction);
    x = 1.0f - x;
  }
  for (; x < kAsymptotic; x += 1.0f) sum -= 1.0f / x;
  const float r = 1.0f / x, s = r * r;
  return sum + (logf(x) - 0.5f * r - s * (1.0f / 12 - s * (1.0f / 120 - s * (1.0f / 252 - s * (1.0f / 240)))));
}

// The derivatives of digamma: (-1)^(n + 1) n! times the sum of each (x + k)^-(n + 1), by Euler and Maclaurin.
inline __device__ __noinline__ float polygamma(float x, int n) {
  float pole = 0.0f, scale = -1.0f, sum = 0.0f;
  for (int i = 1; i <= n; ++i) scale *= -i;
  if (n == 1 && x < 0.0f) {
    const float sine = sinpif(x);
    pole = kPi * kPi / (sine * sine), scale = -1.0f, x = 1.0f - x;
  } else if (x <= 0.0f && x == rintf(x)) {
    return scale / 0.0f;
  }
  const auto power = [n](float r) {
    float product = 1.0f;
    for (int i = 0; i < n; ++i) product *= r;
    return product;
  };
  for (; x < kAsymptotic + n; x += 1.0f) sum += power(1.0f / x) / x;
  const float r = 1.0f / x, s = r * r;
  const float tail = 1.0f - (n + 4) * (n + 5) * s * (1.0f / 42) * (1.0f - (n + 6) * (n + 7) * s * (1.0f / 40));
  const float series = (n + 1) * s * (1.0f / 12) * (1.0f - (n + 2) * (n + 3) * s * (1.0f / 60) * tail);
  return pole + scale * (sum + power(r) * (1.0f / n + 0.5f * r + series));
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
