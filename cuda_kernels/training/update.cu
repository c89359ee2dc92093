// Clips the gradients of up to kTensors parameters, stores them as their `.grad`, and takes the optimizer's step.
//
// config.h has the element type `T`, the type `Real` to compute in, the `Rule`, kUpdates, kTensors, kThreads and
// kElements. All tensors of a parameter are dense and laid out alike. A thread block takes a chunk of kElements for
// each thread. To clip, `training_norm` runs first.
#include "common/copy.cuh"
#include "common/reduce.cuh"
#include "training/rules.cuh"

#include "config.h"

constexpr int kChunk = kThreads * kElements, kWarps = kThreads / kWarpSize;

struct Parameter {
  i64 count;
  T* values;
  const T* gradient;
  T* grad;
  T* state[3];        // or null
  const float* step;  // or null
  const double* row;  // of its group's settings
};

struct Parameters {
  Chunks<kTensors> chunks;
  Parameter at[kTensors];

  // The parameter that has this chunk, and the thread's first element in it.
  __device__ const Parameter& find(i64 chunk, i64& start) const {
    const int index = chunks.tensor_of(chunk);
    start = (chunk - chunks.first[index]) * kChunk + threadIdx.x;
    return at[index];
  }
};

// Each thread block gives one part of the sum of the gradients' squares.
extern "C" __global__ void __launch_bounds__(kThreads)
    training_norm(i64 chunks, double* parts, const __grid_constant__ Parameters parameters) {
  Real sum = 0;
  for (i64 chunk = blockIdx.x; chunk < chunks; chunk += gridDim.x) {
    i64 start;
    const Parameter& parameter = parameters.find(chunk, start);
#pragma unroll
    for (int e = 0; e < kElements; ++e) {
      const i64 i = start + e * kThreads;
      const Real x = i < parameter.count ? Real(parameter.gradient[i]) : Real(0);
      sum += x * x;
    }
  }
  sum = block_sum<kWarps>(sum);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

// The factor of `clip_grad_norm_`, which is NaN if the norm is.
__device__ Real clipping(const double* parts, i64 count, double max_norm) {
  Real sum = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) sum += Real(parts[i]);
  const Real factor = Real(max_norm) / (sqrt(block_sum<kWarps>(sum)) + Real(1e-6));
  return factor > 1 ? Real(1) : factor;
}

// Without `parts`, nothing is clipped.
extern "C" __global__ void __launch_bounds__(kThreads)
    training_update(const double* parts, i64 count, double max_norm, const __grid_constant__ Parameters parameters) {
  i64 start;
  const Parameter& parameter = parameters.find(blockIdx.x, start);
  const bool has[3] = {parameter.state[0] != nullptr, parameter.state[1] != nullptr, parameter.state[2] != nullptr};

  // All loads come first, since the compiler may not move one above a store.
  Real values[kElements] = {}, gradient[kElements] = {}, state[kElements][3] = {};
#pragma unroll
  for (int e = 0; e < kElements; ++e) {
    const i64 i = start + e * kThreads;
    if (i >= parameter.count) continue;
    gradient[e] = Real(parameter.gradient[i]);
    if (kUpdates) values[e] = Real(parameter.values[i]);
#pragma unroll
    for (int s = 0; s < 3; ++s) {
      if (has[s]) state[e][s] = Real(parameter.state[s][i]);
    }
  }
  const Rule rule(parameter.row, parameter.step ? *parameter.step : 0.0f);
  const Real factor = parts ? clipping(parts, count, max_norm) : Real(1);

#pragma unroll
  for (int e = 0; e < kElements; ++e) {
    const i64 i = start + e * kThreads;
    if (i >= parameter.count) continue;
    const T clipped = T(factor * gradient[e]);
    rule(values[e], Real(clipped), state[e], has);
    parameter.grad[i] = clipped;
    if (kUpdates) parameter.values[i] = T(values[e]);
#pragma unroll
    for (int s = 0; s < 3; ++s) {
      if (has[s]) parameter.state[s][i] = T(state[e][s]);
    }
  }
}
