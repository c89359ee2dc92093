// A layer norm and its derivative, on a row in the registers of some neighbouring lanes.
#pragma once

#include "common/fragment.cuh"
#include "common/row.cuh"

template <int Width, int Lanes, int Pack, bool AllPack>
struct NormRow : RowLayout<Width, Lanes, Pack, AllPack> {
  using Layout = RowLayout<Width, Lanes, Pack, AllPack>;
  using Part = typename Layout::Part;

  template <class F>
  __device__ static Part from(F element) {
    Part part;
    repeat<Layout::kElements>([&](int e) { part[e] = Layout::holds(e) ? element(e) : 0.0f; });
    return part;
  }

  __device__ static Part add(const Part& a, const Part& b) {
    return from([&](int e) { return a[e] + b[e]; });
  }

  // A contiguous vector. One that the model lacks has the type void.
  template <class T>
  __device__ static Part parameter(const T* data, float absent) {
    if constexpr (kSame<T, void>) {
      return from([&](int) { return absent; });
    } else {
      return Layout::load(Matrix<T>{data, 0, 1}, 0);
    }
  }

  __device__ static float mean(const Part& x) {
    float sum = 0.0f;
    repeat<Layout::kElements>([&](int e) { sum += x[e]; });
    return group_sum<Lanes>(sum) / Width;
  }

  // The variance is summed around the mean, so a large mean costs no digits.
  struct Standardised {
    Part x;
    float scale;

    __device__ Standardised(const Part& given, float eps) {
      const float centre = mean(given);
      x = from([&](int e) { return given[e] - centre; });
      scale = rsqrtf(Layout::dot(x, x) * (1.0f / Width) + eps);
      x = from([&](int e) { return x[e] * scale; });
    }

    __device__ Part output(const Part& weight, const Part& bias) const {
      return from([&](int e) { return fmaf(x[e], weight[e], bias[e]); });
    }

    // This row's terms of the weight's gradient.
    __device__ Part grad_weight(const Part& grad) const {
      return from([&](int e) { return grad[e] * x[e]; });
    }

    __device__ Part grad_input(const Part& grad, const Part& weight) const {
      const Part scaled = from([&](int e) { return grad[e] * weight[e]; });
      const float centre = mean(scaled), along = Layout::dot(scaled, x) * (1.0f / Width);
      return from([&](int e) { return (scaled[e] - centre - along * x[e]) * scale; });
    }
  };
};
