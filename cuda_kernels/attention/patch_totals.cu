// The gradients of a patch convolution's weight and bias: c = the sum over the images of a b^T.
//
// A thread block takes a fragment of c, and one more column of them takes the bias, for which b is the image's `scale`.
// The warps split the images, and so does the grid's third axis, along which each leaves a share of the sum.
#include "attention/patches.cuh"
#include "common/memory.cuh"
#include "common/reduce.cuh"

#include "config.h"

constexpr int kWarps = 16;

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    attention_patch_totals(const i64 images, const A a, const B b, const C c, const Vector<Scale> scale,
                           float* grad_bias) {
  constexpr int kDepth = fragments_in(A::kColumns);
  const int m = blockIdx.x, n = blockIdx.y, warp = threadIdx.x / kWarpSize;
  const i64 first = blockIdx.z * kWarps + warp, step = gridDim.z * kWarps;
  const bool of_bias = n == fragments_in(C::kColumns);

  Tile<float, 1, 1> sum = {};
  if (of_bias) {
#pragma unroll 4
    for (i64 i = first; i < images * kDepth; i += step) {
      const Fragment<float> x = a.load(i / kDepth, m, i % kDepth);
      const float factor = element_or(scale, i / kDepth, 1.0f);
      sum.at[0][0] += Fragment<float>::from([&](int h, int j) { return factor * x(h, j); });
    }
  } else {
#pragma unroll 4
    for (i64 i = first; i < images * kDepth; i += step) {
      multiply_add<Precision>(
          sum, [&](int) { return a.load(i / kDepth, m, i % kDepth); },
          [&](int) { return b.load(i / kDepth, n, i % kDepth); });
    }
  }

  const Shared<float, 0, 1> shares;
  shares.store(warp, 0, sum.at[0][0]);
  __syncthreads();
  if (warp > 0) return;
  auto total = ordered_sum<kWarps>(Fragment<float>{}, [&](int share) { return shares.load(share, 0); });
  if (!of_bias) return c.store(blockIdx.z, m, n, total);
  total = row_sums(total);
  repeat<2>([&](int h) {
    const int row = m * kFragment + lane_row() + h;
    if (lane_column() == 0 && row < C::kRows) grad_bias[blockIdx.z * C::kRows + row] = total(h, 0);
  });
}
