// c = a b^T for each image, with a warp for each fragment of c. This is a patch convolution, or else its transpose.
//
// The bias counts as one more pixel of each patch, whose value is the image's `scale`. So the convolution adds
// scale * bias to the rows of c. Its transpose, with `kDots`, gives each image one more result: a's columns times the
// bias, plus the image's `scale`. Each of those takes a thread block of its own, and they come first.
#include "attention/patches.cuh"
#include "common/reduce.cuh"

#include "config.h"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;

__device__ __forceinline__ void dot(i64 image, const A& a, const Vector<Bias>& bias, float addend, float* dots) {
  float sum = 0.0f;
#pragma unroll 16
  for (int i = threadIdx.x; i < A::kRows * A::kColumns; i += kThreads) {
    sum = fmaf(float(a(image, i % A::kRows, i / A::kRows)), element_or(bias, i / A::kRows, 0.0f), sum);
  }
  sum = sum_over_warps<kWarps>(group_sum<kWarpSize>(sum));
  if (threadIdx.x == 0) dots[image] = addend + sum;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_patch_product(const i64 images, const A a, const B b, const C c, const Vector<Bias> bias,
                            const Vector<Scale> scale, float* dots) {
  if (kDots && blockIdx.x < images) return dot(blockIdx.x, a, bias, element_or(scale, blockIdx.x, 0.0f), dots);

  constexpr int kDown = fragments_in(C::kRows), kAcross = fragments_in(C::kColumns);
  const i64 index = (blockIdx.x - kDots * images) * kWarps + threadIdx.x / kWarpSize, image = index / (kDown * kAcross);
  if (image >= images) return;
  const int m = index / kAcross % kDown, n = index % kAcross;

  Tile<float, 1, 1> sum = {};
  if (!kDots && bias.data) {
    const float factor = element_or(scale, image, 1.0f);
    sum.at[0][0] = Fragment<float>::from(
        [&](int h, int) { return factor * bias[min(m * kFragment + lane_row() + h, C::kRows - 1)]; });
  }
#pragma unroll 4
  for (int k = 0; k < fragments_in(A::kColumns); ++k) {
    multiply_add<Precision>(sum, [&](int) { return a.load(image, m, k); }, [&](int) { return b.load(image, n, k); });
  }
  c.store(image, m, n, sum.at[0][0]);
}
