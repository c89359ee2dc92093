// A sublayer's two products, in either pass: one expands the width to the middle's columns, and one contracts them.
//
// The units pass in chunks that fit in shared memory, and a cluster deals those to its thread blocks. A product's
// columns are dealt to the warps. Each weight is used by one warp only, so it goes from L2 straight to registers.
#pragma once

#include "attention/rows.cuh"

template <class S, bool Backward, bool Expands>
struct Product {
  static constexpr bool kInner = Expands != Backward;
  using Slot = typename S::template Slot<kInner>;
  static constexpr int kDepth = Expands ? kWidthFragments : S::kChunk * Slot::kPerUnit;
  static constexpr int kRound = ceil_div(kDepth, ceil_div(kDepth, kAhead));

  __device__ static auto request(const S& layer, int chunk, int n, int k) {
    const Slot slot(chunk, Expands ? n : k);
    if constexpr (kInner) {
      return layer.inner[slot.part].template request<!Expands, S::kRagged>(slot.row, slot.size, Expands ? k : n);
    } else {
      return layer.outer.template request<!Expands, S::kRagged>(slot.row, slot.size, Expands ? k : n);
    }
  }

  const S& layer;
  int chunk;
  decltype(request(layer, 0, 0, 0)) pending[kRound];

  __device__ Product(const S& layer) : layer(layer) {}

  __device__ int columns() const { return Expands ? S::units(chunk) * Slot::kPerUnit : kWidthFragments; }
  __device__ int depth() const { return Expands ? kWidthFragments : S::units(chunk) * Slot::kPerUnit; }

  // Asks for the first weights, well before the other factor is ready.
  __device__ void start(int next) {
    chunk = next;
    if (chunk >= S::kChunks || warp() >= columns()) return;
    repeat<kRound>([&](int k) {
      if (k < depth()) pending[k] = request(layer, chunk, warp(), k);
    });
  }

  // For each of the warp's columns, `open(n)` issues the epilogue's loads, and gives the epilogue (m, fragment).
  template <class Left, class Open>
  __device__ void run(Left left, Open open) {
#pragma unroll 1
    for (int n = warp(); n < columns(); n += kWarps) {
      const auto epilogue = open(n);
      Tile<float, kRowFragments, 1> sums = {};
#pragma unroll 1
      for (int first = 0; first < depth(); first += kRound) {
        const bool ends = first + kRound >= depth();
        const int next_column = ends ? n + kWarps : n, next = ends ? 0 : first + kRound;
        const auto within = [&](int k) { return (kDepth % kRound == 0 && depth() == kDepth) || k < depth(); };
        repeat<kRound>([&](int i) {
          if (within(first + i)) {
            multiply_add<Precision>(
                sums, [&](int m) { return left.load(m, first + i); }, [&](int) { return pending[i].get(); });
          }
          if (next_column < columns() && within(next + i)) pending[i] = request(layer, chunk, next_column, next + i);
        });
      }
      repeat<kRowFragments>([&](int m) { epilogue(m, sums.at[m][0]); });
    }
  }
};

template <class S, bool Backward>
struct Branch {
  using Expand = Product<S, Backward, true>;
  using Contract = Product<S, Backward, false>;
  using Core =
      Attend<typename S::CorePrecision, kGroupFragments, kGroupFragments, S::kFragments, S::kFragments, S::kSoftmax>;

  // Whether the middle needs columns from several warps.
  static constexpr bool kGathers = S::kAttends || (S::kParts > 1 && !Backward);

  // A chunk of what the second product reads, and of what a middle that gathers reads before that. The gradients
  // of q and k pass through `Plain` too, if they are to be rotated back.
  static constexpr int kPlainParts = S::kRotates ? S::kParts : Expand::Slot::kParts;
  static constexpr int kPlainAt =
      kMiddleAt + kRowFragments * Contract::kDepth * kFragment * kFragment * sizeof(Precision);
  using Factors = Shared<Precision, kMiddleAt, Contract::kDepth>;
  using Plain = Shared<typename S::CoreInput, kPlainAt, S::kChunk * kPlainParts * S::kFragments>;

  Expand expand;

  __device__ Branch(const S& layer) : expand(layer) { expand.start(Team::rank()); }

  // Takes the published rows to partial results, and arrives at the barrier after which those can be read.
  //
  // `open(chunk, n)` is the first product's. If the middle gathers, `middle(chunk, unit, group)` takes `Plain` to
  // `Factors`.
  template <class Open, class F>
  __device__ void run(Open open, F middle) {
    const S& layer = expand.layer;
#pragma unroll 1
    for (int chunk = Team::rank(); chunk < S::kChunks; chunk += kCluster) {
      const bool later = S::kChunks > kCluster && chunk >= kCluster;
      Contract contract(layer);
      if (!S::kAttends || !Backward) contract.start(chunk);
      if (later) __syncthreads();
      expand.run(Input(), [&](int n) { return open(chunk, n); });
      if constexpr (kGathers) {
        __syncthreads();
#pragma unroll 1
        for (int task = warp(); task < S::units(chunk) * kGroups; task += kWarps) {
          middle(chunk, task / kGroups, task % kGroups);
        }
        if (Backward) contract.start(chunk);  // the derivative needs the registers
      }
      if (S::kChunks > kCluster) expand.start(chunk + kCluster);
      __syncthreads();
      contract.run(Factors(), [&](int n) {
        return [=](int m, Fragment<float> sum) {
          if (later) sum += Rows::partials(m).load(0, n);
          Rows::partials(m).store(0, n, sum);
        };
      });
      if (S::kChunks <= kCluster) break;
    }
    Team::arrive();
  }

  __device__ Core core(const Rows& rows, int chunk, int unit, int group) const {
    Noise rng = expand.layer.middle_rng;
    rng.first_row = (rows.in_batch(group) * S::kUnits + chunk * S::kChunk + unit) * kSquareRows;
    return {kTokens, kTokens, rows.sequences(group), S::kMiddleDropout, rng};
  }

  __device__ auto inputs(const Rows& rows, int chunk, int unit, int group) const {
    return [=, &layer = expand.layer](int m, int h, int query, int key, float product) {
      const i64 sequence = rows.first_sequence(group) + (m * kFragment + lane_row() + h) / kTokens;
      const Place<2> place = {{unsigned(min(sequence, rows.batch - 1)), unsigned(chunk * S::kChunk + unit)}};
      return layer.operands.inputs(place, query, key, product);
    };
  }

  // Replaces each pair of a head's q and k in `Plain` with `function` of the four, and of the tables.
  // All lanes of the warp that has this head and group make the call together.
  template <class F>
  __device__ void rotate(const Rows& rows, int chunk, int unit, int group, F function) const {
    const unsigned count = rows.sequences(group) * kTokens * S::kPairs;
    __syncwarp();
#pragma unroll 1
    for (unsigned i = lane(); i < count; i += kWarpSize) {
      const unsigned row = i / S::kPairs, pair = i % S::kPairs;
      const auto x = array<4>([&](int j) {
        const int first = (unit * S::kParts + j / 2) * S::kFragments * kFragment;
        return &Plain::at(group * kGroupFragments * kFragment + row, first + pair * S::kPairStep + j % 2 * S::kPairGap);
      });
      const Place<2> place = {
          {unsigned(rows.first_sequence(group) + row / kTokens), unsigned(chunk * S::kChunk + unit)}};
      const auto y = function(expand.layer.tables.arguments(place, row % kTokens, pair, *x[0], *x[1], *x[2], *x[3]));
      repeat<4>([&](int j) { *x[j] = typename S::CoreInput(y[j]); });
    }
    __syncwarp();
  }
};

// A layer is attention, and then a feed-forward block unless `kSublayers` is 1. Those that it lacks are never read.
struct Layer {
  Sublayer<Attention> attention;
  Sublayer<FeedForward> feed_forward;

  __device__ const auto& last() const {
    if constexpr (kSublayers == 1) {
      return attention;
    } else {
      return feed_forward;
    }
  }
};

struct Encoder {
  Rows rows;
  Source source;
  Target target;
  Layer layers[kLayers];
};
