// Large GEMMs on Hopper. A thread block's tile is a fragment of rows for each warp, and N fragments wide.
//
// Each warp reads and casts its own rows of the left factor. The right one waits in shared memory, cast already, and
// the tensor cores take `Batch` fragments of terms at a time.
#pragma once

#include "gemm/grouped.cuh"
#include "gemm/warpgroup.cuh"

template <Side, class T>
__device__ __forceinline__ Array<Plane, 1> planes(const Fragment<T>& x) {
  return {{{{{x.words[0][0], x.words[0][1]}, {x.words[1][0], x.words[1][1]}}}}};
}

template <Side>
__device__ __forceinline__ Array<Plane, 2> planes(const Fragment<float>& x) {
  Array<Plane, 2> halves;
  repeat<2, 4>([&](int h, int i) { halves[i / 2].words[h][i % 2] = __float_as_uint(x(h, i)); });
  return halves;
}

template <Side side>
__device__ __forceinline__ Array<Plane, 2> planes(const Fragment<Tf32>& x) {
  return planes<side>(x.cut());
}

// Each factor's low part meets the other's high one.
template <Side side>
__device__ __forceinline__ Array<Plane, 4> planes(const Fragment<Split<__nv_bfloat16>>& x) {
  const Plane low = planes<side>(x.low)[0], short_high = planes<side>(x.short_high)[0];
  const auto high = planes<side>(x.high);
  return {{side == Side::kLeft ? low : short_high, side == Side::kLeft ? short_high : low, high[0], high[1]}};
}

// A batch of the right factor, as the tensor cores read it.
template <class Precision, int N, int Batch>
struct RightBatch {
  static constexpr int kPlanes = sizeof(planes<Side::kLeft>(Fragment<Precision>{})) / sizeof(Plane);

  unsigned words[Batch][kPlanes][N][4][kWarpSize];

  template <class T>
  __device__ void store(int k, int n, const Fragment<T>& fragment) {
    const auto x = planes<Side::kRight>(convert<Precision>(fragment));
    repeat<kPlanes, 4>([&](int p, int i) { words[k][p][n][i][lane()] = x[p].words[i / 2][i % 2]; });
  }

  __device__ static RightBatch* shared() { return reinterpret_cast<RightBatch*>(shared_memory()); }
};

// `Instructions::multiply(plane, c, a, b, adds)` starts c = a b^T, or c += a b^T, in the type of that plane.
// Its operands are N fragments of registers, and so patterns/rows/wide.py has to write it.
template <class Precision, int N, int Batch, class Instructions>
struct WideTile {
  using Right = RightBatch<Precision, N, Batch>;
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
    return array<Batch>([&](int i) { return planes<Side::kLeft>(convert<Precision>(requests[i].get())); });
  }

  // Calls meanwhile() while the tensor cores work.
  template <class Left, class F>
  __device__ void add_product(Left& left, const Right& right, F meanwhile) {
    // The tensor cores round their sums toward zero, so for all of float32 each batch starts from nothing.
    Tile<float, 1, N> product;
    auto& target = kIsSplit<Precision> ? product : sums;
    repeat<Batch, Right::kPlanes>([&](int i, int p) { pin(left[i][p]); });
    repeat<Right::kPlanes, Batch>([&](int p, int i) {
      if (i == 0 && p % 2 == 0) begin_products();  // again where the type changes
      const bool adds = !kIsSplit<Precision> || p + i > 0;
      Instructions::multiply(p, target, left[i][p], describe_planes(right.words[i][p]), adds);
    });
    end_products();
    meanwhile();
    await_products();
    repeat<N>([&](int n) { pin(target.at[0][n]); });
    if (kIsSplit<Precision>) sums += product;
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
template <class Precision, int N, int Batch, class Instructions>
struct WideGemm : WideTile<Precision, N, Batch, Instructions> {
  using Right = RightBatch<Precision, N, Batch>;
  static constexpr int kPerWarp = ceil_div(N * Batch, kGemmWarps);

  int split, splits;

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
      auto factors = this->cast_left(left);
      left = this->request_left(a, k + stride);
      __syncthreads();
      this->add_product(factors, Right::shared()[buffer], [&] {
        stage(buffer ^ 1, right);
        right = request_right(k + 2 * stride);
      });
    }
  }

 private:
  __device__ static int index(int i) { return (i * kGemmWarps + gemm_warp()) % (N * Batch); }

  template <class Requests>
  __device__ static void stage(int buffer, const Requests& requests) {
    repeat<kPerWarp>([&](int i) {
      if (i * kGemmWarps + gemm_warp() >= N * Batch) return;
      Right::shared()[buffer].store(index(i) % Batch, index(i) / Batch, requests[i].get());
    });
    publish_to_products();  // here, since it also waits for the loads that are on their way
  }
};
