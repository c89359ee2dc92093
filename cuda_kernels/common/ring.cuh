// Batches that Hopper's bulk copies bring from global memory, through a ring of slots in shared memory.
#pragma once

#include "common/warpgroup.cuh"

// All `Warps` read each batch, in order. One thread starts the copies. The ring lies in shared memory itself.
template <int Slots, int SlotBytes, int Warps>
class Ring {
 public:
  static constexpr int kSlots = Slots;

  // By that thread, before a barrier.
  __device__ void init() {
    repeat<Slots>([&](int slot) {
      filled_[slot].init(1);
      emptied_[slot].init(Warps);
    });
    publish_to_products();
  }

  // Waits until the warps have released the slot's last batch, and then starts the copy.
  __device__ void fetch(unsigned batch, const void* source, unsigned bytes) {
    if (batch >= Slots) emptied_[batch % Slots].wait(batch / Slots - 1);
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];"
        :
        : "r"(address(&filled_[batch % Slots])), "r"(address(slots_[batch % Slots])),
          "l"(__cvta_generic_to_global(source)), "r"(bytes)
        : "memory");
  }

  // Waits for the batch.
  __device__ void* acquire(unsigned batch) {
    filled_[batch % Slots].wait(batch / Slots);
    __syncwarp();
    return slots_[batch % Slots];
  }

  __device__ void release(unsigned batch) {
    if (lane() == 0) emptied_[batch % Slots].arrive();
  }

 private:
  __device__ static unsigned address(const void* x) { return __cvta_generic_to_shared(x); }

  // Goes through phases. One ends when its arrivals and its copies are all there.
  struct Barrier {
    u64 state;

    __device__ void init(int arrivals) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals) : "memory");
    }

    __device__ void arrive() {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory");
    }

    // For the end of a phase, which must be the current one or the one before.
    __device__ void wait(unsigned phase) {
      unsigned ended;
      do {
        asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(address(this)), "r"(phase % 2)
                     : "memory");
      } while (!ended);
    }
  };

  unsigned char slots_[Slots][SlotBytes];
  Barrier filled_[Slots], emptied_[Slots];
};
