// Unrolled loops, and the arrays in registers that they index.
#pragma once

// Calls f(0), f(1), ... f(N - 1), unrolled, so that f can index registers.
template <int N, class F>
__device__ __forceinline__ void repeat(F f) {
#pragma unroll
  for (int i = 0; i < N; ++i) f(i);
}

template <int M, int N, class F>
__device__ __forceinline__ void repeat(F f) {
  repeat<M>([&](int m) { repeat<N>([&](int n) { f(m, n); }); });
}

template <class T, int N>
struct Array {
  T at[N];
  __device__ T& operator[](int i) { return at[i]; }
  __device__ const T& operator[](int i) const { return at[i]; }

  __device__ void operator+=(const Array& other) {
    repeat<N>([&](int i) { at[i] += other.at[i]; });
  }
};

// f(0), f(1), ... f(N - 1).
template <int N, class F>
__device__ __forceinline__ auto array(F f) {
  Array<decltype(f(0)), N> items;
  repeat<N>([&](int i) { items[i] = f(i); });
  return items;
}
