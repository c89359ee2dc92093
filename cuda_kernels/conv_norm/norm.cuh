// The parameters and statistics of a norm, as a kernel's arguments.
#pragma once

#include "common/types.cuh"

// A number that indices below 2^31 are divided by.
struct Divisor {
  i64 value, multiplier, shift;

  __device__ unsigned quotient(unsigned x) const { return i64(x) * unsigned(multiplier) >> int(shift); }
  __device__ unsigned remainder(unsigned x) const { return x - quotient(x) * unsigned(value); }
};

struct alignas(16) Affine {
  float mean, rstd, scale, shift;

  __device__ float operator()(float x) const { return fmaf(x - mean, scale, shift); }
};

// (x + input_bias - mean) / sqrt(variance + eps) * weight + bias. A batch norm has a group for each channel.
// A type of void leaves its term out. With `BiasBySample` each segment is a sample with an input bias of its own.
template <class InputBias, class Mean, class Variance, class Weight, class Bias, bool BiasBySample>
struct Norm {
  Strided<InputBias, 1> input_bias;
  Strided<Mean, 1> mean;
  Strided<Variance, 1> variance;
  Strided<Weight, 1> weight;
  Strided<Bias, 1> bias;
  Divisor group_size;
  i64 segment_groups;  // 0 if all segments have the same statistics
  double eps;
  i64 sample_stride;  // of the input bias

  __device__ i64 group(unsigned segment, int channel) const {
    return segment * segment_groups + group_size.quotient(channel);
  }

  __device__ float input_bias_of(i64 segment, i64 channel) const {
    Strided<InputBias, 1> own = input_bias;
    if constexpr (BiasBySample) own.data += segment * sample_stride;
    return own.get(channel, 0.0f);
  }

  // As if there were no statistics.
  __device__ Affine parameters(unsigned segment, int channel) const {
    return {-input_bias_of(segment, channel), 1.0f, weight.get(channel, 1.0f), bias.get(channel, 0.0f)};
  }

  __device__ Affine normalising(const Affine& parameters, float its_mean, float its_variance) const {
    const float rstd = kSame<Variance, void> ? 1.0f : rsqrtf(its_variance + float(eps));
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
