// Casts filters, and puts them in the order in which pixel_convolution.cuh multiplies them: [step][fragment][lane].
//
// `kUnits` has each unit's tap times the number of quads plus its quad, or -1 for zeros.
#include "common/fragment.cuh"

#include "config.h"

#include "conv_norm/factors.cuh"

// A thread block takes a step, and a warp a fragment of 16 output channels. The filters are [output, input, taps].
extern "C" __global__ void conv_norm_pixel_filters(const Strided<const Filter, 5> filters, uint4* packed) {
  constexpr int kQuads = ceil_div(kInputs, kQuad), kPerWord = kQuad / 4;
  packed[blockIdx.x * blockDim.x + threadIdx.x] = quad([&](int k) {
    const int word = k / kPerWord, unit = kUnits[2 * blockIdx.x + word % 2], tap = unit / kQuads, g = lane() / 4;
    const int output = threadIdx.x / kWarpSize * kFragment + g / 2 * 4 + word / 2 * 2 + g % 2;
    const int input = unit % kQuads * kQuad + lane() % 4 * kPerWord + k % kPerWord;
    if (unit < 0 || output >= kOutputs || input >= kInputs) return 0.0f;
    return filters(output, input, tap / (kTapsDown * kTapsAcross), tap / kTapsAcross % kTapsDown, tap % kTapsAcross);
  });
}
