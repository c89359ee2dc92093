// The GEMM of a large layer on Hopper. Every row of tiles reads all the weights, so an earlier launch casts them once.
// They then come from the L2 cache by bulk copies, into a ring of `Slots` batches, and cost the warps no work.
#pragma once

#include "common/ring.cuh"
#include "gemm/wide.cuh"

// Casts one term's weights, a fragment in each warp. `cast` has `batches` for each column of tiles, and the term's are
// from `first` on.
template <class Precision, int N, int Batch, class Weights>
__device__ void cast_weights(unsigned block, const Weights& weights, void* cast, int first, int batches) {
  const int depth = ceil_div(fragments_in(*weights.columns), Batch) * Batch;
  const int n = (block * kGemmWarps + gemm_warp()) / depth, k = (block * kGemmWarps + gemm_warp()) % depth;
  if (n >= ceil_div(fragments_in(*weights.rows), N) * N) return;
  static_cast<Strip<Precision, N>*>(cast)[i64(n / N * batches + first) * Batch + k].store(n % N, weights.load(n, k));
}

template <class Precision, int N, int Batch, int Slots, int Ahead>
struct StreamedGemm : WideTile<Precision, N, Batch> {
  using Right = Array<Strip<Precision, N>, Batch>;

  __device__ StreamedGemm(unsigned block, unsigned across, const void* cast, int batches)
      : StreamedGemm::WideTile(block, across),
        weights(static_cast<const Right*>(cast) + block % across * batches),
        batches(batches) {
    if (threadIdx.x == 0) {
      ring().init();
      repeat<Slots - kLag>([&](int batch) { fetch(batch); });
    }
    __syncthreads();
  }

  // Adds the next term, of which `a` is the left factor.
  template <class A>
  __device__ void multiply_add(const A& a) {
    const int count = ceil_div(fragments_in(*a.columns), Batch);
    auto pending = array<Ahead>([&](int i) { return this->request_left(a, i * Batch); });
#pragma unroll 1
    for (int first = 0; first < count; first += Ahead) {
      repeat<Ahead>([&](int i) {
        if (first + i >= count) return;
        auto factors = this->cast_left(pending[i]);
        pending[i] = this->request_left(a, (first + i + Ahead) * Batch);
        if (threadIdx.x == 0) fetch(next + Slots - kLag);
        multiply_add_together(this->sums, factors, static_cast<Right*>(ring().acquire(next))->at, [] {});
        ring().release(next++);
      });
    }
  }

 private:
  // A slot is filled again this many batches after its use, so that one warpgroup can cast while the other multiplies.
  static constexpr int kLag = 2;
  static_assert(Slots > kLag);

  const Right* weights;
  int batches;
  unsigned next = 0;

  __device__ static auto& ring() { return *reinterpret_cast<Ring<Slots, sizeof(Right), kGemmWarps>*>(shared_memory()); }

  __device__ void fetch(unsigned batch) const {
    if (batch < batches) ring().fetch(batch, weights + batch, sizeof(Right));
  }
};
