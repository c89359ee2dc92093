// Takes a tile of sequences through a stack of encoder layers. With `kSaves`, it writes what the backward pass reads.
#include "attention/branch.cuh"

template <class S>
struct Norm {
  Row::Part weight, bias;

  __device__ Norm(const S& layer) : weight(norm_gain(layer)), bias(Row::parameter(layer.norm_bias, 0.0f)) {}

  __device__ Rows::Parts operator()(const Rows& rows, const S& layer, const Rows::Parts& x) const {
    if constexpr (kSaves) rows.store(layer.norm_input, x);
    Rows::Parts y;
    Rows::each([&](int i) { y[i] = layer_norm<S::kCentres>(Row(), S::kEps, x[i]).affine(weight, bias); });
    return y;
  }
};

// Adds the branch to the stream, once its partial results are there.
template <class S>
__device__ __forceinline__ void finish(const Rows& rows, const S& layer, Rows::Parts& x) {
  const Row::Part bias = Row::parameter(layer.outer_bias, 0.0f);
  const Norm norm(layer);
  Team::wait();
  Rows::Parts branch;
  Rows::each([&](int i) { branch[i] = Row::add(Rows::total<S::kChunks>(i), bias); });
  branch = rows.dropped(layer, branch);
  Rows::each([&](int i) { x[i] = Row::add(x[i], branch[i]); });
  if constexpr (S::kNorm == NormAt::kAfter) x = norm(rows, layer, x);
}

// `before()` completes x. It runs while this sublayer's first weights are on their way.
template <class S, class Before>
__device__ __forceinline__ void begin(const Rows& rows, const S& layer, Rows::Parts& x, Before before) {
  using Own = Branch<S, false>;
  Own branch(layer);
  const Norm norm(layer);
  before();
  const Rows::Parts input = S::kNorm == NormAt::kBefore ? norm(rows, layer, x) : x;
  Rows::publish(input);
  if constexpr (kSaves) rows.store(layer.input, input);

  const auto activate = [&](int chunk, int m, int unit, const auto&... parts) {
    const typename S::template Slot<false> slot(chunk, unit);
    const Fragment<float> y = pointwise(S::function(), parts...)[0] * rows.middle_factors(layer, m, slot);
    typename Own::Factors().store(m, unit, slot.cropped(y));
  };
  const auto open = [&](int chunk, int n) {
    const typename S::template Slot<true> slot(chunk, n);
    auto* const biases = layer.inner_bias[slot.part];
    const auto bias =
        fragment_at<0, 1, S::kBiasPack, false, true>(biases + slot.row, kFragment, biases ? slot.size : 0);
    return [&, slot, chunk, n, request = bias.request(0, 0)](int m, Fragment<float> y) {
      y += convert<float>(request.get());
      if constexpr (kSaves && !S::kRotates) rows.fragment<S>(layer.expanded, m, slot).store(0, 0, y);
      if constexpr (Own::kGathers) {
        typename Own::Plain().store(m, n, slot.cropped(y));
      } else {
        activate(chunk, m, n, y);
      }
    };
  };
  branch.run(open, [&](int chunk, int unit, int group) {
    const auto part = [&](int p) {
      return [=](int m, int d) {
        return typename Own::Plain().load(group * kGroupFragments + m, (unit * S::kParts + p) * S::kFragments + d);
      };
    };
    if constexpr (S::kRotates) {
      using Slot = typename S::template Slot<true>;
      branch.rotate(rows, chunk, unit, group, S::rotation());
      if constexpr (kSaves) {  // q and k as the scores read them
#pragma unroll 1
        for (int i = 0; i < kGroupFragments * Slot::kPerUnit; ++i) {
          const int m = group * kGroupFragments + i % kGroupFragments, n = unit * Slot::kPerUnit + i / kGroupFragments;
          rows.fragment<S>(layer.expanded, m, Slot(chunk, n)).store(0, 0, typename Own::Plain().load(m, n));
        }
      }
    }
    if constexpr (S::kAttends) {
      const auto sink = [&](int m, int d, const Fragment<float>& y) {
        const typename S::template Slot<false> slot(chunk, unit * S::kFragments + d);
        typename Own::Factors().store(group * kGroupFragments + m, unit * S::kFragments + d, slot.cropped(y));
        if constexpr (kSaves) rows.fragment<S>(layer.mixed, group * kGroupFragments + m, slot).store(0, 0, y);
      };
      branch.core(rows, chunk, unit, group)
          .forward(part(0), part(1), part(2), S::function(), branch.inputs(rows, chunk, unit, group), sink);
    } else if constexpr (Own::kGathers) {
      repeat<kGroupFragments>(
          [&](int m) { activate(chunk, group * kGroupFragments + m, unit, part(0)(m, 0), part(1)(m, 0)); });
    }
  });
}

extern "C" __global__ void CLUSTER __launch_bounds__(kWarps* kWarpSize, 1)
    attention_encoder_forward(const __grid_constant__ Encoder encoder) {
  const Rows rows = encoder.rows;
  Team::arrive();  // no thread block may be written to before it runs
  Rows::Parts x = rows.load(encoder.source);
#pragma unroll 1
  for (int i = 0; i < kLayers; ++i) {
    const Layer& layer = encoder.layers[i];
    begin(rows, layer.attention, x, [&] { i ? finish(rows, encoder.layers[i - 1].last(), x) : Team::wait(); });
    if constexpr (kSublayers == 2) begin(rows, layer.feed_forward, x, [&] { finish(rows, layer.attention, x); });
  }
  finish(rows, encoder.layers[kLayers - 1].last(), x);
  rows.store(encoder.target, x);
}
