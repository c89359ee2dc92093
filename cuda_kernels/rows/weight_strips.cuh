// The weights of a chain whose warpgroups multiply together. They are all in shared memory, or pass through a ring.
#pragma once

#include "common/ring.cuh"

// A cast weight. For each fragment of terms, each of the `Owners` of columns has a strip of N fragments.
template <class Precision, int N, int Owners>
struct Strips {
  Strip<Precision, N>* first;

  __device__ static Strips at(void* address) { return {static_cast<Strip<Precision, N>*>(address)}; }

  template <class T>
  __device__ void store(int n, int k, const Fragment<T>& x) const {
    first[k * Owners + n / N].store(n % N, x);
  }

  // Adds the owner's part of the product with the terms from k on.
  template <class Left>
  __device__ void multiply_add(Tile<float, 1, N>& y, Left& left, int k, int owner) const {
    multiply_add_together<Owners>(y, left, first + k * Owners + owner, [] {});
  }
};

// For each tile, the same `Batches` of strips come in the order of their use. pack.cu has cast them.
template <class Precision, int Owners, int Batches, class Slots, int Offset>
class StripStream {
 public:
  // Before a barrier. `starts` has the first byte of each batch, and the end of the last.
  __device__ void start(const unsigned char* cast, const int* starts, int tiles) {
    cast_ = cast, starts_ = starts, end_ = tiles * Batches;
    if (!is_fetcher()) return;
    ring().init();
    repeat<Slots::kSlots>([&](int batch) { fetch(batch); });
  }

  // As for `Strips`, except that it takes the next batch, whichever terms were asked for.
  template <int N, class Left>
  __device__ void multiply_add(Tile<float, 1, N>& y, Left& left, int, int owner) {
    using Weight = Strips<Precision, N, Owners>;
    Weight::at(ring().acquire(next_)).multiply_add(y, left, 0, owner);
    ring().release(next_);
    if (is_fetcher()) fetch(next_ + Slots::kSlots);
    __syncwarp();
    ++next_;
  }

 private:
  const unsigned char* cast_;
  const int* starts_;
  unsigned next_ = 0, end_;

  __device__ static Slots& ring() { return *reinterpret_cast<Slots*>(shared_memory() + Offset); }

  // It waits for all others, so the last warpgroup is the one that falls behind.
  __device__ static bool is_fetcher() { return threadIdx.x == blockDim.x - 1; }

  __device__ void fetch(unsigned batch) const {
    const int start = starts_[batch % Batches];
    if (batch < end_) ring().fetch(batch, cast_ + start, starts_[batch % Batches + 1] - start);
  }
};
