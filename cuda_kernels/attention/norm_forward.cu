// output = layer_norm(a + b). With `kSum`, the sum is written too.
#include "attention/norm.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    attention_norm_forward(const Batch<kDims> batch, const A a, const B b, const Weight* weight, const Bias* bias,
                           const double eps, const Output output, const Sum sum) {
  const Row::Part weights = Row::parameter(weight, 1.0f), biases = Row::parameter(bias, 0.0f);
  each_row(batch, [&](const Place<kDims>& place, bool present) {
    const Row::Part x = Row::add(load(a, place), load(b, place));
    const Row::Part y = layer_norm(Row(), eps, x).affine(weights, biases);
    if (present) Row::store(&output.at(place, 0), y);
    if (kSum && present) Row::store(&sum.at(place, 0), x);
  });
}
