// The random numbers of a fused dropout. Each depends on its place alone, so a backward pass can draw them again, in
// any layout. fusion_backend/expression/noise.py gives the same.
#pragma once

#include "common/fragment.cuh"

// What dropout multiplies an element with.
__device__ __forceinline__ float dropout_factor(float uniform, float probability) {
  return uniform >= probability ? 1.0f / (1.0f - probability) : 0.0f;
}

// A matrix of floats in [0, 1) without bounds, as a kernel argument.
struct Noise {
  const i64* seed;
  i64 stream, first_row;

  // Columns 4 quad to 4 quad + 3, from one call of Philox4x32-10.
  __device__ Floats<4> four(i64 row, unsigned quad) const {
    const i64 key = __ldg(seed);
    row += first_row;
    unsigned x[4] = {quad, unsigned(row), unsigned(row >> 32), unsigned(stream)};
    repeat<10>([&](unsigned round) {
      const auto a = x[0] * 0xd2511f53ull, b = x[2] * 0xcd9e8d57ull;
      x[0] = unsigned(b >> 32) ^ x[1] ^ (unsigned(key) + round * 0x9e3779b9u);
      x[2] = unsigned(a >> 32) ^ x[3] ^ (unsigned(key >> 32) + round * 0xbb67ae85u);
      x[1] = b;
      x[3] = a;
    });
    Floats<4> numbers;
    repeat<4>([&](int i) { numbers[i] = float(x[i] >> 8) * 0x1p-24f; });
    return numbers;
  }

  // `Pack` neighbours in a row, from a multiple of that on.
  template <int Pack>
  __device__ Floats<Pack> packet(i64 row, unsigned column) const {
    const Floats<4> x = four(row, column / 4);
    Floats<Pack> numbers;
    repeat<Pack>([&](int i) {
      const int place = column % 4 / Pack * Pack + i;
      numbers[i] = place & 2 ? (place & 1 ? x[3] : x[2]) : (place & 1 ? x[1] : x[0]);
    });
    return numbers;
  }

  // The fragment of columns n that begins at row `top`.
  __device__ Fragment<float> fragment(i64 top, int n) const {
    const auto rows = array<2>([&](int h) { return four(top + lane_row() + h, (n * kFragment + lane_column()) / 4); });
    return Fragment<float>::from([&](int h, int i) { return rows[h][i]; });
  }

  // As for `Global`, except that nothing is drawn until it is needed.
  struct Request {
    const Noise* rng;
    int m, n;
    __device__ Fragment<float> get() const { return rng->fragment(i64(m) * kFragment, n); }
  };

  __device__ Request request(int m, int n) const { return {this, m, n}; }

  __device__ Noise shifted(i64 streams) const { return {seed, stream + streams, first_row}; }
};
