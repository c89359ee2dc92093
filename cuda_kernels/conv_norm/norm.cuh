// The parameters and statistics of a norm, as a kernel's arguments.
#pragma once

#include "common/types.cuh"

// A number that indices below 2^31 are divided by.
struct Divisor {
  i64 value, multiplier, shift;

  __device__ unsigned quotient(unsigned x) const { return i64(x) * unsigned(multiplier) >> int(shift); }
  __device__ unsigned remainder(unsigned x) const { return x - quotient(x) * unsigned(value); }
};

// A value for each channel or group, which may be absent. A thread block reads it once, so its type is not compiled in.
struct Values {
  enum Type : i64 { kFloat, kHalf, kBfloat16 };

  void* data;
  i64 stride;
  Type type;

  // Reads halves and has no branches, so that several values can be on their way at once.
  __device__ float get(i64 i, float otherwise) const {
    const int more = type == kFloat;
    const unsigned short* const halves = static_cast<const unsigned short*>(data) + (i * stride << more);
    const unsigned short low = data ? halves[0] : 0, high = data ? halves[more] : 0;
    const float wide = __uint_as_float(high << 16 | low * more), narrow = __half2float(__ushort_as_half(low));
    return !data ? otherwise : type == kHalf ? narrow : wide;
  }

  __device__ void set(i64 i, float x) const {
    if (type == kFloat) at<float>(i) = x;
    if (type == kHalf) at<__half>(i) = x;
    if (type == kBfloat16) at<__nv_bfloat16>(i) = x;
  }

 private:
  template <class T>
  __device__ T& at(i64 i) const {
    return static_cast<T*>(data)[i * stride];
  }
};

struct alignas(16) Affine {
  float mean, rstd, scale, shift;

  __device__ float operator()(float x) const { return fmaf(x - mean, scale, shift); }
};

// (x + bias - mean) / sqrt(variance + eps) * weight + shift. A batch norm has a group for each channel.
struct Norm {
  Values bias, mean, variance, weight, shift;
  Divisor group_size;
  i64 segment_groups;  // 0 if all segments have the same statistics
  double eps;

  __device__ i64 group(unsigned segment, int channel) const {
    return segment * segment_groups + group_size.quotient(channel);
  }

  // As if there were no statistics.
  __device__ Affine parameters(int channel) const {
    return {-bias.get(channel, 0.0f), 1.0f, weight.get(channel, 1.0f), shift.get(channel, 0.0f)};
  }

  __device__ Affine normalising(const Affine& parameters, float its_mean, float its_variance) const {
    const float rstd = variance.data ? rsqrtf(its_variance + float(eps)) : 1.0f;
    return {its_mean + parameters.mean, rstd, rstd * parameters.scale, parameters.shift};
  }
};

struct Statistics {
  float mean, variance;

  __device__ Statistics(double sum, double squares, double per_element) {
    const double exact_mean = sum * per_element, spread = squares * per_element - exact_mean * exact_mean;
    mean = exact_mean;
    variance = spread < 0.0 ? 0.0 : spread;  // keeps NaN
  }
};
