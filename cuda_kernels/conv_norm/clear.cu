// Zeroes the sums that thread blocks then add to.
#include "conv_norm/partials.cuh"

extern "C" __global__ void conv_norm_clear(double* sums, const i64 count) {
  for (i64 i = threadIdx.x; i < count; i += blockDim.x) sums[i] = 0.0;
}
