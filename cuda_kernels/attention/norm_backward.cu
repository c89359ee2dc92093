// The gradient of a + b in layer_norm(a + b), and each thread block's share of those of the gain and the shift.
#include "attention/norm.cuh"

// `grad_sum` is read only with `kSum`. With `kBoth`, the gradient is written again in a second type.
// The shares are [thread blocks, kWidth].
extern "C" __global__ void __launch_bounds__(kThreads)
    attention_norm_backward(const Batch<kDims> batch, const Sum sum, const Gain* gain, const double eps,
                            const Output grad, const GradSum grad_sum, const A grad_a, const B grad_b,
                            float* gain_shares, float* shift_shares) {
  const Row::Part gains = Row::parameter(gain, 1.0f);
  Row::Part grad_gain = {}, grad_shift = {};
  each_row(batch, [&](const Place<kDims>& place, bool present) {
    const Row::Part x = load(sum, place), g = load(grad, place), other = kSum ? load(grad_sum, place) : Row::Part{};
    const Row::Standardised norm(x, eps);
    const Row::Part result = Row::add(norm.grad_input(g, gains), other);
    if (!present) return;
    Row::store(&grad_a(place, 0), result);
    if constexpr (kBoth) Row::store(&grad_b(place, 0), result);
    grad_gain = Row::add(grad_gain, norm.grad_gain(g));
    grad_shift = Row::add(grad_shift, g);
  });

  __shared__ __align__(16) float rows[kRowsPerBlock][kWidth];
  const auto share = [&](const Row::Part& part, float* shares) {
    Row::store(rows[threadIdx.x / kLanes], part);
    __syncthreads();
    for (int column = threadIdx.x; column < kWidth; column += kThreads) {
      float total = 0.0f;
      repeat<kRowsPerBlock>([&](int row) { total += rows[row][column]; });
      shares[i64(blockIdx.x) * kWidth + column] = total;
    }
  };
  share(grad_gain, gain_shares);
  __syncthreads();
  share(grad_shift, shift_shares);
}
