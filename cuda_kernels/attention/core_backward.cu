// The gradients of q, k and v, with the weights computed again.
#include "attention/core.cuh"

struct OperandGrads {
  Batched<float, kDims> of[ScoreOperands::kCount + !ScoreOperands::kCount];
};

// `grad_weights` is read only with `kWeights`. The bits of `kOperandGrads` say which operands get a gradient, one for
// each pair of tokens.
extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    attention_core_backward(const __grid_constant__ Problem problem, const Output grad, const Weights grad_weights,
                            const GradQuery grad_q, const GradKey grad_k, const GradValue grad_v,
                            const OperandGrads operand_grads) {
  const Core core = problem.core();
  if (core.count <= 0) return;
  const Tokens<kQueryFragments> queries(problem, core.queries, core.count);
  const Tokens<kKeyFragments> keys(problem, core.keys, core.count);

  Core::Square from_weights = {};
  if constexpr (kWeights) {
    core.each_pair([&](int m, int n, int h, int i, int query, int key, bool) {
      from_weights.at[m][n].at[h][i] = float(grad_weights.at(queries.places[m][h], query, key));
    });
  }
  const auto to_operands = [&](int m, int h, int query, int key, const auto& results) {
    repeat<ScoreOperands::kCount>([&](int i) {
      if (kOperandGrads >> i & 1) {
        operand_grads.of[i].at(queries.places[m][h], query, key) = results[ScoreOperands::kFirst + i];
      }
    });
  };
  core.backward(queries.source<kSize>(problem.q), keys.source<kSize>(problem.k), keys.source<kValueSize>(problem.v),
                queries.source<kValueSize>(grad), from_weights, score(), score_vjp(), queries.inputs(problem),
                to_operands, queries.sink<kSize>(grad_q), keys.sink<kSize>(grad_k), keys.sink<kValueSize>(grad_v));
}
