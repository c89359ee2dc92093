// The tensors of an encoder's sublayer, y = x + outer(middle(inner(x))), with a norm on the branch's input or on y.
//
// The middle is attention or an activation. Its columns form units that it takes one at a time: the heads, or else
// fragments of 16. For each unit, the inner layer gives one part, two for a gated activation, or the three parts q, k
// and v. Each part is padded to whole fragments, which are called slots. Where heads share the weights of a part, each
// of them computes it, and has columns of its own in what is saved.
//
// Dropout may act on attention's weights or the activation's result, and on the branch's.
#pragma once

#include "attention/attend.cuh"
#include "attention/batched.cuh"

enum class NormAt { kNowhere, kBefore, kAfter };

// The fragment whose first element is at `first`. Only the sizes that may be below 16 are looked at.
template <i64 RowStride, i64 ColumnStride, int Pack, bool FewerRows, bool FewerColumns, class T>
__device__ __forceinline__ auto fragment_at(T* first, int rows, int columns) {
  constexpr int kPack = ColumnStride == 1 || Pack < 2 ? Pack : 2;
  using View =
      Global<T, FewerRows ? kDynamic : kFragment, FewerColumns ? kDynamic : kFragment, RowStride, ColumnStride, kPack>;
  return View{first, {rows}, {columns}, {}, {}};
}

// A weight as [middle columns, width], whichever way it is used. `Pack` neighbours along a stride of 1 move together.
template <class T, int Width, i64 RowStride, i64 ColumnStride, int Pack>
struct Weight {
  T* data;

  // Of `size` rows from `row` on, the fragment of columns `n`.
  template <bool Transposed, bool Ragged>
  __device__ auto request(int row, int size, int n) const {
    constexpr bool kNarrow = Width % kFragment != 0;
    T* const first = data + row * RowStride + n * kFragment * ColumnStride;
    if constexpr (Transposed) {
      return fragment_at<ColumnStride, RowStride, Pack, kNarrow, Ragged>(first, Width - n * kFragment, size)
          .request(0, 0);
    } else {
      return fragment_at<RowStride, ColumnStride, Pack, Ragged, kNarrow>(first, size, Width - n * kFragment)
          .request(0, 0);
    }
  }
};

// Some of the tokens, as [sequence, token, width].
template <class T>
struct Piece {
  Strided<T, 3> tokens;
  i64 start, length;

  // Calls f(row, its column stride) if the piece has this token.
  template <class F>
  __device__ void with_row(unsigned sequence, int token, F f) const {
    const unsigned index = token - start;
    if (index < length) f(tokens.address(sequence, index), tokens.strides[2]);
  }
};

template <class First, class... Rest>
struct Pieces {
  First first;
  Pieces<Rest...> rest;

  template <class F>
  __device__ void with_row(unsigned sequence, int token, F f) const {
    first.with_row(sequence, token, f);
    rest.with_row(sequence, token, f);
  }
};

template <class Last>
struct Pieces<Last> : Last {};

// The columns of a head's q and k that are mixed before the scores: pair p has p * `Step`, and the one `Gap` further on.
template <int Pairs, int Step, int Gap, class Tables>
struct Rotated {
  static constexpr int kPairs = Pairs, kPairStep = Step, kPairGap = Gap;

  Tables tables;  // each [sequence, head, token, pair]
};

struct Unrotated {
  static constexpr int kPairs = 0;
};

// `Shape` is the sublayer's part of config.h. All that is saved, or left for the sums over the rows, is contiguous.
template <class Shape>
struct Sublayer : Shape, Shape::Rotation {
  using Factor = typename Shape::Factor;

  typename Shape::Inner inner[Shape::kParts];
  typename Shape::InnerBias* inner_bias[Shape::kParts];  // may be null
  typename Shape::Outer outer;
  const typename Shape::OuterBias* outer_bias;
  const typename Shape::NormWeight* norm_weight;
  const typename Shape::NormBias* norm_bias;
  typename Shape::ScoreOperands operands;
  Noise middle_rng, output_rng;

  typename Shape::Stream* norm_input;
  Factor *input, *expanded, *mixed;  // the inner layer's input and output, and the outer one's input
  Factor *grad_output, *grad_expanded;
  float *norm_weight_terms, *norm_bias_terms;

  static constexpr int kFragments = fragments_in(Shape::kSize);  // of one part of one unit
  static constexpr int kChunks = ceil_div(Shape::kUnits, Shape::kChunk);
  static constexpr bool kAttends = Shape::kParts == 3, kRotates = Shape::Rotation::kPairs > 0;
  static constexpr bool kRagged = Shape::kSize % kFragment != 0 || Shape::kMixed % Shape::kSize != 0;

  __device__ static int units(int chunk) {
    return Shape::kUnits % Shape::kChunk ? min(Shape::kChunk, Shape::kUnits - chunk * Shape::kChunk) : Shape::kChunk;
  }

  // Slot `index` of a chunk, among the inner layer's outputs if it is `Expanded`, or else among the middle's.
  template <bool Expanded>
  struct Slot {
    static constexpr int kParts = Expanded ? Shape::kParts : 1, kPerUnit = kParts * kFragments;
    static constexpr int kWidth = Expanded ? Shape::kExpanded : Shape::kMixed;

    int part, row, column, size;  // the row of its part's weight, and the column of what is saved

    __device__ Slot(int chunk, unsigned index) : part(index / kFragments % kParts) {
      const int unit = chunk * Shape::kChunk + index / kPerUnit, within = index % kFragments * kFragment;
      row = unit * (Expanded ? Shape::unit_stride(part) : Shape::kSize) + within;
      column = row + (Expanded ? Shape::first_column(part) : 0);
      if constexpr (Expanded && Shape::kShares) {
        row = unit / Shape::kGroup * Shape::group_stride(part) + unit % Shape::kGroup * Shape::head_step(part) + within;
      }
      size = min(Shape::kSize, Shape::kMixed - unit * Shape::kSize) - within;
    }

    __device__ Fragment<float> cropped(const Fragment<float>& x) const {
      return kRagged ? crop(x, kFragment, size) : x;
    }
  };
};
