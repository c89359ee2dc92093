// The GEMM of a large product on Hopper. Every row of tiles reads all of the right factor, so an earlier launch casts
// it once. It then comes from the L2 cache by bulk copies, into a ring of `Slots` batches, at no work for the warps.
#pragma once

#include "common/ring.cuh"
#include "gemm/wide.cuh"

// A right factor that is cast: so many `batches` for each column of tiles.
template <class Precision, int N, int Batch>
struct CastFactor {
  using Strips = Array<Strip<Precision, N>, Batch>;

  Strips* data;
  i64 across, batches;

  // Casts one term, a fragment in each warp. It has `count` of the batches, from `first` on.
  template <class Matrix>
  __device__ void fill(unsigned block, const Matrix& term, i64 first, unsigned count) const {
    const unsigned fragment = block * kGemmWarps + gemm_warp();
    const unsigned n = fragment / (count * Batch), k = fragment % (count * Batch);
    if (n < across * N) data[n / N * batches + first + k / Batch][k % Batch].store(n % N, term.request(n, k).get());
  }
};

// Those of `join_splits`, by one thread block.
__device__ inline void clear_counters(unsigned* counters, i64 count) {
  for (i64 i = threadIdx.x; i < count; i += kGemmThreads) counters[i] = 0;
}

// Thread blocks split the batches into `splits` runs. `Ahead` batches of the left factor are on their way.
template <class Precision, int N, int Batch, int Slots, int Ahead>
struct StreamedGemm : WideTile<Precision, N, Batch> {
  using Right = CastFactor<Precision, N, Batch>;

  __device__ StreamedGemm(unsigned block, unsigned down, unsigned splits, const Right& right)
      : StreamedGemm::WideTile(block, down, right.across, splits),
        skipped(right.batches * this->split / splits),
        batches(right.batches * (this->split + 1) / splits - skipped),
        strips(right.data + this->first_column / N * right.batches + skipped) {
    if (threadIdx.x == 0) {
      ring().init();
      repeat<Slots - 1>([&](int batch) { fetch(batch); });
    }
    __syncthreads();
  }

  // Adds the next term, of which `a` is the left factor.
  template <class A>
  __device__ void multiply_add(const A& a) {
    const int count = ceil_div(fragments_in(*a.columns), Batch);
    const int start = max(skipped, 0), stop = min(count, start + batches - next);
    skipped -= count;
    auto pending = array<Ahead>([&](int i) { return this->request_left(a, (start + i) * Batch); });
#pragma unroll 1
    for (int first = start; first < stop; first += Ahead) {
      repeat<Ahead>([&](int i) {
        if (first + i >= stop) return;
        auto factors = this->cast_left(pending[i]);
        multiply_add_together(this->sums, factors, static_cast<Strips*>(ring().acquire(next))->at, [&] {
          pending[i] = this->request_left(a, (first + i + Ahead) * Batch);
          if (threadIdx.x == 0) fetch(next + Slots - 1);
        });
        ring().release(next++);
      });
    }
  }

  // True in the last thread block of a tile to get here, which then has the sums of all, added in their order.
  // `parts` has room for the sums of each thread block, and `arrivals` a zero for each tile.
  __device__ bool join_splits(float* parts, unsigned* arrivals, unsigned splits) {
    const auto part = [&](unsigned block, int n, int h) {
      return reinterpret_cast<float4*>(parts) + ((i64(block) * N + n) * 2 + h) * kGemmThreads + threadIdx.x;
    };
    const unsigned first = this->tile * splits;
    repeat<N, 2>([&](int n, int h) {
      const auto& x = this->sums.at[0][n].at[h];
      *part(first + this->split, n, h) = {x[0], x[1], x[2], x[3]};
    });
    __threadfence();
    __syncthreads();
    if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(arrivals + this->tile, 1) == splits - 1)) return false;
    __threadfence();
    this->sums = {};
#pragma unroll 1
    for (unsigned block = first; block < first + splits; ++block) {
      repeat<N>([&](int n) {
        const auto x = array<2>([&](int h) { return __ldcg(part(block, n, h)); });
        this->sums.at[0][n] += {{{x[0].x, x[0].y, x[0].z, x[0].w}, {x[1].x, x[1].y, x[1].z, x[1].w}}};
      });
    }
    return true;
  }

  // Like `finish`, for the transpose of the product.
  template <class F>
  __device__ void finish_transposed(F prepare) {
    const Shared<float, 0, N> turned;
    __syncthreads();  // the ring's slots are then free
    repeat<N>([&](int n) { turned.store(gemm_warp(), n, this->sums.at[0][n]); });
    __syncwarp();
    repeat<N>([&](int n) { this->sums.at[0][n] = turned.transposed().load(n, gemm_warp()); });
    this->finish([&](int m, int n) { return prepare(n, m); });
  }

 private:
  using Strips = typename Right::Strips;

  int skipped;  // the batches of the terms to come that earlier splits take
  int batches, next = 0;
  const Strips* strips;

  __device__ static auto& ring() {
    return *reinterpret_cast<Ring<Slots, sizeof(Strips), kGemmWarps>*>(shared_memory());
  }

  __device__ void fetch(int batch) const {
    if (batch < batches) ring().fetch(batch, strips + batch, sizeof(Strips));
  }
};
