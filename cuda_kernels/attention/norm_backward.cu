// The gradient of a + b in layer_norm(a + b), and each thread block's share of those of the weight and the bias.
#include "attention/norm.cuh"
#include "common/reduce.cuh"

// `grad_sum` is read only with `kSum`. With `kBoth`, the gradient is written again in a second type.
// The shares are [thread blocks, kWidth].
extern "C" __global__ void __launch_bounds__(kThreads)
    attention_norm_backward(const Batch<kDims> batch, const Sum sum, const Weight* weight, const double eps,
                            const Output grad, const GradSum grad_sum, const A grad_a, const B grad_b,
                            float* weight_shares, float* bias_shares) {
  const Row::Part weights = Row::parameter(weight, 1.0f);
  Row::Part grad_weight = {}, grad_bias = {};
  each_row(batch, [&](const Place<kDims>& place, bool present) {
    const Row::Part x = load(sum, place), g = load(grad, place), other = kSum ? load(grad_sum, place) : Row::Part{};
    const auto norm = layer_norm(Row(), eps, x);
    const Row::Part result = Row::add(norm.grad_input(g, weights), other);
    if (!present) return;
    Row::store(&grad_a.at(place, 0), result);
    if constexpr (kBoth) Row::store(&grad_b.at(place, 0), result);
    grad_weight = Row::add(grad_weight, norm.grad_weight(g));
    grad_bias = Row::add(grad_bias, g);
  });

  __shared__ __align__(16) float rows[kRowsPerBlock][kWidth];
  const auto share = [&](const Row::Part& part, float* shares) {
    Row::store(rows[threadIdx.x / kLanes], part);
    __syncthreads();
    for (int column = threadIdx.x; column < kWidth; column += kThreads) {
      const float total = ordered_sum<kRowsPerBlock>(0.0f, [&](int row) { return rows[row][column]; });
      shares[i64(blockIdx.x) * kWidth + column] = total;
    }
  };
  share(grad_weight, weight_shares);
  __syncthreads();
  share(grad_bias, bias_shares);
}
