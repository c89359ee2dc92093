// Large GEMMs on Hopper. A thread block's tile is a fragment of rows for each warp, and N fragments wide.
//
// Each warp reads and casts its own rows of the left factor. The right one waits in shared memory, cast already, and
// the tensor cores take `Batch` fragments of terms at a time.
#pragma once

#include "common/warpgroup.cuh"
#include "gemm/grouped.cuh"

template <class Precision, int N, int Batch>
struct WideTile {
  unsigned tile;
  int split, row, first_column;
  Tile<float, 1, N> sums = {};

  // The result has `down` x `across` tiles, and thread blocks split the terms of each, `splits` ways. The tiles are
  // taken in bands of rows, so that those which run at one time read few rows of either factor.
  __device__ WideTile(unsigned block, unsigned down, unsigned across, unsigned splits)
      : tile(block / splits), split(block % splits) {
    const unsigned top = tile / (kBand * across) * kBand, place = tile - top * across, height = min(kBand, down - top);
    row = (top + place % height) * kGemmWarps + gemm_warp();
    first_column = place / height * N;
  }

  // Calls prepare(m, n), which asks for operands, for each fragment of the sum. Its result later gets the fragments,
  // as the epilogue of a `Gemm` does.
  template <int Weights = 1, int First = 0, class F>
  __device__ void finish(F prepare) const {
    static_assert(N % Weights == 0);
    constexpr int kAcross = N / Weights, kEnd = First + kEpilogueAhead < kAcross ? First + kEpilogueAhead : kAcross;
    finish_together<Weights, First, kEnd>(prepare);
    if constexpr (kEnd < kAcross) finish<Weights, kEnd>(prepare);
  }

  // As for a `Gemm`.
  template <class Matrix>
  __device__ void store_left_sums(const Matrix& column) const {
    if (first_column == 0) column.store(row, 0, left_sums.total());
  }

 protected:
  template <class A>
  __device__ auto request_left(const A& a, int k) const {
    return array<Batch>([&](int i) { return a.request(row, k + i); });
  }

  template <class Requests>
  __device__ auto cast_left(const Requests& requests) {
    if (first_column == 0) {
      LeftSums own;  // fewer additions to a long sum lose less
      repeat<Batch>([&](int i) { own.add(requests[i].get()); });
      repeat<2>([&](int h) { left_sums.at[h] += own.at[h]; });
    }
    return array<Batch>([&](int i) { return left_planes<Precision>(requests[i].get()); });
  }

 private:
  static constexpr unsigned kBand = 12;
  static constexpr int kEpilogueAhead = 5;

  LeftSums left_sums;  // which cost nothing unless they are stored

  template <int Weights, int First, int End, class F>
  __device__ void finish_together(F prepare) const {
    const auto epilogue = prepare(row, first_column / Weights + End - 1);
    if constexpr (First + 1 < End) finish_together<Weights, First, End - 1>(prepare);
    epilogue(array<Weights>([&](int w) { return sums.at[0][(End - 1) * Weights + w]; }));
  }
};

// For a weight gradient, whose factors few tiles read. The warps cast the right one into one of two buffers, while the
// tensor cores read the other.
template <class Precision, int N, int Batch>
struct WideGemm : WideTile<Precision, N, Batch> {
  static constexpr int kPerWarp = ceil_div(N * Batch, kGemmWarps);

  int splits;

  __device__ WideGemm(unsigned block, unsigned down, unsigned across, unsigned splits)
      : WideGemm::WideTile(block, down, across, splits), splits(splits) {}

  // Adds a b^T. There is only one such term.
  template <class A, class B>
  __device__ void multiply_add(const A& a, const B& b) {
    const int depth = fragments_in(*a.columns), start = this->split * Batch, stride = splits * Batch;
    const auto request_right = [&](int k) {
      const int first = this->first_column;
      return array<kPerWarp>([&](int i) { return b.request(first + index(i) / Batch, k + index(i) % Batch); });
    };
    auto left = this->request_left(a, start);
    auto right = request_right(start);
    stage(0, right);
    right = request_right(start + stride);
#pragma unroll 1
    for (int k = start, buffer = 0; k < depth; k += stride, buffer ^= 1) {
      auto factors = this->cast_left(left);
      left = this->request_left(a, k + stride);
      __syncthreads();
      multiply_add_together(this->sums, factors, strips(buffer), [&] {
        stage(buffer ^ 1, right);
        right = request_right(k + 2 * stride);
      });
    }
  }

 private:
  __device__ static int index(int i) { return (i * kGemmWarps + gemm_warp()) % (N * Batch); }

  __device__ static auto* strips(int buffer) {
    return reinterpret_cast<Strip<Precision, N>*>(shared_memory()) + buffer * Batch;
  }

  template <class Requests>
  __device__ static void stage(int buffer, const Requests& requests) {
    repeat<kPerWarp>([&](int i) {
      if (i * kGemmWarps + gemm_warp() >= N * Batch) return;
      strips(buffer)[index(i) % Batch].store(index(i) / Batch, requests[i].get());
    });
    publish_to_products();  // here, since it also waits for the loads that are on their way
  }
};
