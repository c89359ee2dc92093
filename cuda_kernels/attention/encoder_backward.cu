// Takes the gradient of a tile of sequences back through a stack of encoder layers.
//
// For the parameters' gradients, it writes the factors and terms that are then summed over the rows.
#include "attention/branch.cuh"

template <class S>
struct Norm {
  Row::Part weight;
  Rows::Parts x;

  __device__ Norm(const Rows& rows, const S& layer, NormAt at) : weight(norm_gain(layer)) {
    if (S::kNorm == at) x = rows.load(layer.norm_input);
  }

  __device__ Rows::Parts operator()(const Rows& rows, const S& layer, const Rows::Parts& grad) const {
    Rows::Parts terms, result;
    Rows::each([&](int i) {
      const auto norm = layer_norm<S::kCentres>(Row(), S::kEps, x[i]);
      terms[i] = norm.grad_weight(grad[i]);
      result[i] = norm.grad_input(grad[i], weight);
    });
    rows.store(layer.norm_weight_terms, terms);
    rows.store(layer.norm_bias_terms, grad);
    return result;
  }
};

// Adds the gradient that came through the branch, once its partial results are there.
template <class S>
__device__ __forceinline__ void finish(const Rows& rows, const S& layer, Rows::Parts& grad) {
  const Norm norm(rows, layer, NormAt::kBefore);
  Team::wait();
  Rows::Parts branch;
  Rows::each([&](int i) { branch[i] = Rows::total<S::kChunks>(i); });
  if constexpr (S::kNorm == NormAt::kBefore) branch = norm(rows, layer, branch);
  Rows::each([&](int i) { grad[i] = Row::add(grad[i], branch[i]); });
}

// `before()` completes the gradient. It runs while this sublayer's first weights are on their way.
template <class S, class Before>
__device__ __forceinline__ void begin(const Rows& rows, const S& layer, Rows::Parts& grad, Before before) {
  using Own = Branch<S, true>;
  using Slot = typename S::template Slot<true>;
  Own branch(layer);
  const Norm norm(rows, layer, NormAt::kAfter);
  before();
  if constexpr (S::kNorm == NormAt::kAfter) grad = norm(rows, layer, grad);
  const Rows::Parts grad_output = rows.dropped(layer, grad);
  Rows::publish(grad_output);
  rows.store(layer.grad_output, grad_output);

  const auto pass_on = [&](int chunk, int m, int n, const Fragment<float>& y) {
    const Slot slot(chunk, n);
    typename Own::Factors().store(m, n, slot.cropped(y));
    rows.fragment<S>(layer.grad_expanded, m, slot).store(0, 0, y);
  };
  // The gradient of a head's output lies in `Plain` as its last part.
  const auto in_plain = [](int n) { return n + (n / S::kFragments + 1) * (Own::kPlainParts - 1) * S::kFragments; };
  const auto open = [&](int chunk, int n) {
    const typename S::template Slot<false> slot(chunk, n);
    if constexpr (S::kAttends) {
      return [=](int m, const Fragment<float>& y) { typename Own::Plain().store(m, in_plain(n), slot.cropped(y)); };
    } else {
      const auto saved = array<kRowFragments * S::kParts>([&](int i) {
        return rows.fragment<S>(layer.expanded, i / S::kParts, Slot(chunk, n * S::kParts + i % S::kParts))
            .request(0, 0);
      });
      return [&, chunk, n, slot, saved](int m, const Fragment<float>& y) {
        const Fragment<float> factors = rows.middle_factors(layer, m, slot);
        const auto results = [&] {
          if constexpr (S::kParts == 1) {
            return pointwise(S::derivative(), saved[m].get(), y * factors);
          } else {
            return pointwise(S::derivative(), saved[2 * m].get(), saved[2 * m + 1].get(), y * factors);
          }
        }();
        repeat<S::kParts>([&](int p) { pass_on(chunk, m, n * S::kParts + p, results[p]); });
        rows.fragment<S>(layer.mixed, m, slot).store(0, 0, results[S::kParts] * factors);
      };
    }
  };
  branch.run(open, [&](int chunk, int unit, int group) {
    const int top = group * kGroupFragments;
    const auto first = [&](int p) { return (unit * S::kParts + p) * S::kFragments; };
    const auto part = [&](int p) {
      return [&, p](int m, int d) {
        return rows.fragment<S>(layer.expanded, top + m, Slot(chunk, first(p) + d)).load(0, 0);
      };
    };
    const auto sink = [&](int p) {
      return [&, p](int m, int d, const Fragment<float>& y) {
        if (S::kRotates && p < 2) {
          typename Own::Plain().store(top + m, first(p) + d, y);
        } else {
          pass_on(chunk, top + m, first(p) + d, y);
        }
      };
    };
    const auto grad_mixed = [&](int m, int d) {
      return typename Own::Plain().load(top + m, in_plain(unit * S::kFragments + d));
    };
    if constexpr (S::kAttends) {
      branch.core(rows, chunk, unit, group)
          .backward(part(0), part(1), part(2), grad_mixed, {}, S::function(), S::derivative(),
                    branch.inputs(rows, chunk, unit, group), [](auto...) {}, sink(0), sink(1), sink(2));
    }
    if constexpr (S::kRotates) {
      branch.rotate(rows, chunk, unit, group, S::rotation_back());
#pragma unroll 1
      for (int i = 0; i < kGroupFragments * 2 * S::kFragments; ++i) {
        const int m = top + i % kGroupFragments, n = first(0) + i / kGroupFragments;
        pass_on(chunk, m, n, convert<float>(typename Own::Plain().load(m, n)));
      }
    }
  });
}

extern "C" __global__ void CLUSTER __launch_bounds__(kWarps* kWarpSize, 1)
    attention_encoder_backward(const __grid_constant__ Encoder encoder) {
  const Rows rows = encoder.rows;
  Team::arrive();  // no thread block may be written to before it runs
  Rows::Parts grad = rows.load(encoder.source);
#pragma unroll 1
  for (int i = kLayers - 1; i >= 0; --i) {
    const Layer& layer = encoder.layers[i];
    begin(rows, layer.last(), grad,
          [&] { i < kLayers - 1 ? finish(rows, encoder.layers[i + 1].attention, grad) : Team::wait(); });
    if constexpr (kSublayers == 2) begin(rows, layer.attention, grad, [&] { finish(rows, layer.feed_forward, grad); });
  }
  finish(rows, encoder.layers[0].attention, grad);
  rows.store(encoder.target, grad);
}
