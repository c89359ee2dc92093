// A tile of whole sequences on its way through an encoder, and how the thread blocks of a cluster share its rows.
//
// Each row of the residual stream stays in the registers of one warp, which also runs the norms on it. It publishes
// the row to all thread blocks for the inner layer, and adds up their partial results of the outer layer.
#pragma once

#include "attention/sublayer.cuh"
#include "common/layer_norm.cuh"

#include "config.h"

constexpr int kWidthFragments = fragments_in(kWidth);

// Attention takes a group of rows at a time. Its last rows are padding, unless the sequences fill it.
constexpr int kGroupFragments = fragments_in(kTokens), kGroups = kRowFragments / kGroupFragments;
constexpr int kPerGroup = kGroupFragments * kFragment / kTokens;

using Team = Cluster<kCluster>;
using Row = LaneRow<kWidth, kWarpSize, kPack, kAllPack>;

// Shared memory starts with the published rows. A lone thread block writes its partial results over them.
constexpr int kPitch = kWidthFragments * kFragment + 8;  // which spreads a fragment's rows over the banks
constexpr int kTileFloats = kRowFragments * kFragment * kPitch, kPartialsAt = kCluster > 1 ? kTileFloats : 0;
constexpr int kInputAt = (kPartialsAt + kTileFloats) * sizeof(float);
constexpr int kMiddleAt = kInputAt + kRowFragments * kWidthFragments * kFragment * kFragment * sizeof(Precision);
using Input = Shared<Precision, kInputAt, kWidthFragments>;

__device__ __forceinline__ int warp() { return threadIdx.x / kWarpSize % kWarps; }

// What a sublayer's norm multiplies with.
template <class S>
__device__ __forceinline__ Row::Part norm_gain(const S& layer) {
  const Row::Part weight = Row::parameter(layer.norm_weight, 1.0f);
  return S::kGainOffset == 0.0f ? weight : Row::map([](float x) { return x + S::kGainOffset; }, weight);
}

struct Rows {
  static constexpr int kPerBlock = kRowFragments * kFragment / kCluster, kPerWarp = ceil_div(kPerBlock, kWarps);
  using Parts = Array<Row::Part, kPerWarp>;

  i64 batch;

  __device__ static i64 in_batch(int group) { return i64(blockIdx.x / kCluster) * kGroups + group; }
  __device__ i64 first_sequence(int group) const { return in_batch(group) * kPerGroup; }
  __device__ int sequences(int group) const { return max(0ll, min(i64(kPerGroup), batch - first_sequence(group))); }

  // A slot of row fragment m, in a matrix that has a row for each token.
  template <class S, class Slot, class T>
  __device__ auto fragment(T* matrix, int m, const Slot& slot) const {
    const int group = m / kGroupFragments, skipped = m % kGroupFragments * kFragment;
    T* const first = matrix + (first_sequence(group) * kTokens + skipped) * Slot::kWidth + slot.column;
    const int height = sequences(group) * kTokens - skipped;
    return fragment_at<Slot::kWidth, 1, S::kSlotPack, true, S::kRagged>(first, height, slot.size);
  }

  // What the middle's dropout multiplies a slot of row fragment m with.
  template <class S, class Slot>
  __device__ Fragment<float> middle_factors(const S& layer, int m, const Slot& slot) const {
    if constexpr (S::kMiddleDropout == 0.0f) return Fragment<float>::from([](int, int) { return 1.0f; });
    const i64 top = first_sequence(m / kGroupFragments) * kTokens + m % kGroupFragments * kFragment;
    const Fragment<float> numbers = layer.middle_rng.fragment(top, slot.row / kFragment);
    return Fragment<float>::from([&](int h, int i) { return dropout_factor(numbers(h, i), S::kMiddleDropout); });
  }

  // The branch's result, or its gradient, after the dropout.
  template <class S>
  __device__ Parts dropped(const S& layer, Parts x) const {
    if constexpr (S::kOutputDropout == 0.0f) return x;
    each_token([&](int i, i64 sequence, int token) {
      repeat<Row::kPackets>([&](int j) {
        const auto numbers =
            layer.output_rng.template packet<kPack>(sequence * kTokens + token, Row::column(j * kPack));
        repeat<kPack>([&](int e) { x[i][j * kPack + e] *= dropout_factor(numbers[e], S::kOutputDropout); });
      });
    });
    return x;
  }

  // Calls f(i) for each of the warp's rows, padding included.
  template <class F>
  __device__ static void each(F f) {
    repeat<kPerWarp>([&](int i) {
      if (kPerBlock % kWarps == 0 || i * kWarps + warp() < kPerBlock) f(i);
    });
  }

  template <class From>
  __device__ Parts load(const From& pieces) const {
    Parts x = {};
    each_token([&](int i, i64 sequence, int token) {
      pieces.with_row(sequence, token, [&](auto* row, i64 stride) { x[i] = Row::load(matrix_of(row, stride), 0); });
    });
    return x;
  }

  template <class T>
  __device__ Parts load(T* matrix) const {
    Parts x = {};
    each_token(
        [&](int i, i64 sequence, int token) { x[i] = Row::load(matrix + (sequence * kTokens + token) * kWidth); });
    return x;
  }

  template <class To>
  __device__ void store(const To& pieces, const Parts& x) const {
    each_token([&](int i, i64 sequence, int token) {
      pieces.with_row(sequence, token, [&](auto* row, i64) { Row::store(row, x[i]); });
    });
  }

  template <class T>
  __device__ void store(T* matrix, const Parts& x) const {
    each_token(
        [&](int i, i64 sequence, int token) { Row::store(matrix + (sequence * kTokens + token) * kWidth, x[i]); });
  }

  // Makes the rows the `Input` of every thread block.
  __device__ static void publish(const Parts& x) {
    each([&](int i) {
      repeat<kCluster>([&](int rank) { Row::store(Team::at(rank, floats() + in_tile(i) * kPitch), x[i]); });
    });
    Team::arrive();
    Team::wait();
    const Global<float, kRowFragments * kFragment, kWidth, kPitch, 1, kPack> tile = {floats()};
#pragma unroll
    for (int first = 0; first < kRowFragments * kWidthFragments; first += kWarps) {
      const int m = (first + warp()) / kWidthFragments, n = (first + warp()) % kWidthFragments;
      if (m < kRowFragments) Input().store(m, n, tile.load(m, n));
    }
    __syncthreads();
  }

  // Where this thread block leaves its partial results for row fragment m: with the owners of the rows.
  __device__ static auto partials(int m) {
    const int pair = (m * kFragment + lane_row()) / 2;
    float* const first = floats() + kPartialsAt + (Team::rank() * kPerBlock + pair / kCluster * 2) * kPitch;
    using View = Global<float, kFragment, kWidthFragments * kFragment, kPitch, 1, 4>;
    return View{Team::at(pair % kCluster, first) - lane_row() * kPitch};
  }

  // The sum of those that the first `Count` thread blocks left for the warp's row i.
  template <int Count>
  __device__ static Row::Part total(int i) {
    Row::Part sum = {};
    repeat<(Count < kCluster ? Count : kCluster)>([&](int rank) {
      sum = Row::add(sum, Row::load(floats() + kPartialsAt + (rank * kPerBlock + i * kWarps + warp()) * kPitch));
    });
    return sum;
  }

 private:
  __device__ static float* floats() { return reinterpret_cast<float*>(shared_memory()); }

  template <class T>
  __device__ static Matrix<T> matrix_of(T* row, i64 stride) {
    return {row, 0, stride};
  }

  // The rows are dealt to the thread blocks in pairs, since a lane has two rows of a fragment.
  __device__ static int in_tile(int i) {
    const int local = i * kWarps + warp();
    return (local / 2 * kCluster + Team::rank()) * 2 + local % 2;
  }

  template <class F>
  __device__ void each_token(F f) const {
    each([&](int i) {
      const int group = in_tile(i) / (kGroupFragments * kFragment), within = in_tile(i) % (kGroupFragments * kFragment);
      if (within / kTokens < sequences(group)) f(i, first_sequence(group) + within / kTokens, within % kTokens);
    });
  }
};
