// Weights that are too large for shared memory, in a chain that reads them again in each turn of a loop.
//
// pack.cu has put each warp's fragments in the order in which it multiplies them. So the warp can have the next few on
// their way at all times, across layers, barriers and turns. Each lane reads only what it has fetched itself.
#pragma once

#include "common/mma.cuh"

// A fragment as it lies in a stream, where the lanes' pieces take turns.
template <class T>
union Packed {
  static constexpr int kSize = kFragment * kFragment * sizeof(T) / sizeof(uint4), kPieces = kSize / kWarpSize;

  Fragment<T> fragment;
  uint4 pieces[kPieces];

  __device__ Fragment<T> get() const {
    if constexpr (kIsSplit<T>) return Fragment<T>::of(fragment.high, fragment.low);
    return fragment;
  }
};

// Gives `count` fragments over and over, through a ring of `Depth` in shared memory.
template <class T, int Depth>
class WeightStream {
 public:
  __device__ WeightStream(const uint4* fragments, int count, int first_byte)
      : source_(fragments + lane()), ring_(first_byte + lane() * sizeof(uint4)), count_(count) {
    if (count == 0) return;
    repeat<Depth - 1>([&](int slot) { fetch(slot); });
    advance();
  }

  // No fetch may outlive the thread block's shared memory.
  __device__ ~WeightStream() { asm volatile("cp.async.wait_all;" ::: "memory"); }

  // As for `Global`, except that each `get` gives the next fragment, whichever was asked for.
  struct Request {
    WeightStream* stream;

    __device__ Fragment<T> get() const {
      const Fragment<T> fragment = stream->next_.get();
      stream->advance();
      return fragment;
    }
  };

  struct Reader {
    WeightStream* stream;

    template <Side>
    __device__ Request request(int, int) const {
      return {stream};
    }
  };

  __device__ Reader reader() { return {this}; }

 private:
  const uint4* source_;
  int ring_, count_, fetched_ = 0, slot_ = 0;
  Packed<T> next_;

  __device__ uint4* in_ring(int slot, int piece) const {
    return reinterpret_cast<uint4*>(shared_memory() + ring_) + slot * Packed<T>::kSize + piece * kWarpSize;
  }

  __device__ void fetch(int slot) {
    repeat<Packed<T>::kPieces>([&](int i) {
      const unsigned to = __cvta_generic_to_shared(in_ring(slot, i));
      const uint4* const from = source_ + fetched_ * Packed<T>::kSize + i * kWarpSize;
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
    });
    asm volatile("cp.async.commit_group;" ::: "memory");
    fetched_ = fetched_ + 1 == count_ ? 0 : fetched_ + 1;
  }

  __device__ void advance() {
    static_assert((Depth & (Depth - 1)) == 0);
    fetch((slot_ + Depth - 1) & (Depth - 1));
    asm volatile("cp.async.wait_group %0;" ::"n"(Depth - 1) : "memory");
    repeat<Packed<T>::kPieces>([&](int i) { next_.pieces[i] = *in_ring(slot_, i); });
    slot_ = (slot_ + 1) & (Depth - 1);
  }
};
