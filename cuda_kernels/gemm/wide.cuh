// Large GEMMs on Hopper. A thread block's tile is a fragment of rows for each warp, and N fragments wide.
//
// Each warp reads and casts its own rows of the left factor. The right one waits in shared memory, cast already, and
// the tensor cores take `Batch` fragments of terms at a time.
#pragma once

#include "common/warpgroup.cuh"
#include "gemm/grouped.cuh"

template <class Precision, int N, int Batch>
struct WideTile {
  static constexpr int kEpilogueAhead = 5;

  int row, first_column;
  Tile<float, 1, N> sums = {};

  __device__ WideTile(unsigned tile, unsigned across)
      : row(tile / across * kGemmWarps + gemm_warp()), first_column(tile % across * N) {}

  // Calls prepare(m, n), which asks for operands, for each fragment of the sum. Its result later gets the fragment.
  template <int First = 0, class F>
  __device__ void finish(F prepare) const {
    constexpr int kEnd = First + kEpilogueAhead < N ? First + kEpilogueAhead : N;
    finish_together<First, kEnd>(prepare);
    if constexpr (kEnd < N) finish<kEnd>(prepare);
  }

 protected:
  template <class A>
  __device__ auto request_left(const A& a, int k) const {
    return array<Batch>([&](int i) { return a.request(row, k + i); });
  }

  template <class Requests>
  __device__ static auto cast_left(const Requests& requests) {
    return array<Batch>([&](int i) { return left_planes<Precision>(requests[i].get()); });
  }

 private:
  template <int First, int End, class F>
  __device__ void finish_together(F prepare) const {
    const auto epilogue = prepare(row, first_column + End - 1);
    if constexpr (First + 1 < End) finish_together<First, End - 1>(prepare);
    epilogue(Array<Fragment<float>, 1>{{sums.at[0][End - 1]}});
  }
};

// For a weight gradient, whose factors few tiles read. The warps cast the right one into one of two buffers, while the
// tensor cores read the other. Thread blocks split the terms, `splits` ways.
template <class Precision, int N, int Batch>
struct WideGemm : WideTile<Precision, N, Batch> {
  static constexpr int kPerWarp = ceil_div(N * Batch, kGemmWarps);

  int split, splits;
  LeftSums left_sums;

  __device__ WideGemm(unsigned block, unsigned across, unsigned splits)
      : WideGemm::WideTile(block / splits, across), split(block % splits), splits(splits) {}

  // Adds a b^T. There is only one such term.
  template <class A, class B>
  __device__ void multiply_add(const A& a, const B& b) {
    const int depth = (*a.columns + kFragment - 1) / kFragment, stride = splits * Batch;
    const auto request_right = [&](int k) {
      const int first = this->first_column;
      return array<kPerWarp>([&](int i) { return b.request(first + index(i) / Batch, k + index(i) % Batch); });
    };
    auto left = this->request_left(a, split * Batch);
    auto right = request_right(split * Batch);
    stage(0, right);
    right = request_right(split * Batch + stride);
#pragma unroll 1
    for (int k = split * Batch, buffer = 0; k < depth; k += stride, buffer ^= 1) {
      repeat<Batch>([&](int i) { left_sums.add(left[i].get()); });
      auto factors = this->cast_left(left);
      left = this->request_left(a, k + stride);
      __syncthreads();
      multiply_add_together(this->sums, factors, strips(buffer), [&] {
        stage(buffer ^ 1, right);
        right = request_right(k + 2 * stride);
      });
    }
  }

  // As for a `Gemm`.
  template <class Matrix>
  __device__ void store_left_sums(const Matrix& column) const {
    if (this->first_column == 0) column.store(this->row, 0, left_sums.total());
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
