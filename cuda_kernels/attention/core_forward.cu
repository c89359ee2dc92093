// output = softmax(score(q k^T)) v, for up to 32 queries and keys. All tensors are read and written where they lie.
#include "attention/core.cuh"

// `weights` is written only with `kWeights`.
extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    attention_core_forward(const __grid_constant__ Problem problem, const Output output, const Weights weights) {
  const Core core = problem.core();
  if (core.count <= 0) return;
  const Tokens<kQueryFragments> queries(problem, core.queries, core.count);
  const Tokens<kKeyFragments> keys(problem, core.keys, core.count);
  const auto p = core.forward(queries.source<kSize>(problem.q), keys.source<kSize>(problem.k),
                              keys.source<kValueSize>(problem.v), score(), queries.inputs(problem),
                              queries.sink<kValueSize>(output));
  if constexpr (kWeights) {
    core.each_pair([&](int m, int n, int h, int i, int query, int key, bool paired) {
      if (paired) weights.at(queries.places[m][h], query, key) = p.at[m][n](h, i);
    });
  }
}
