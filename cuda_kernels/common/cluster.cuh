// Thread blocks that work together through each other's shared memory. More than one needs sm_90.
#pragma once

#include "common/fragment.cuh"

template <int Size>
struct Cluster {
  __device__ static int rank() { return blockIdx.x % Size; }

  // The two halves of a barrier. Loads that are issued between them do not hold the others up.
  __device__ static void arrive() {
    if constexpr (Size > 1) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  }

  __device__ static void wait() {
    if constexpr (Size > 1) {
      asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    } else {
      __syncthreads();
    }
  }

  // The same place in the shared memory of another thread block.
  __device__ static float* at(int rank, float* address) {
    if constexpr (Size > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
    return address;
  }
};

// Keeps parts of shared memory equal in the thread blocks of a cluster, each of which has `Warps` that take part.
//
// The cluster's own barrier waits for a thread's stores to global memory, and empties the L1 cache. This one counts
// the others' warps and bytes in an mbarrier. There are two, in the first 16 bytes of shared memory, which take turns:
// a fast warp may already send for the next round while a slow thread block still waits for this one.
template <int Blocks, int Warps>
class Exchange {
 public:
  // All threads of the cluster call this once, before anything else. It is a barrier too.
  __device__ static void start() {
    if constexpr (Blocks > 1) {
      if (threadIdx.x < 2) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier(threadIdx.x)), "r"((Blocks - 1) * Warps));
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
      }
      __syncwarp();
    }
    Cluster<Blocks>::arrive();
    Cluster<Blocks>::wait();
  }

  // Copies to the others what this warp has written from that byte on. They can read it after the next `sync`.
  template <int Bytes>
  __device__ void send(int offset) {
    if constexpr (Blocks > 1) {
      static_assert(Bytes % sizeof(uint4) == 0);
      constexpr int kPackets = Bytes / sizeof(uint4);
      __syncwarp();
      repeat<ceil_div(kPackets, kWarpSize)>([&](int i) {
        const int packet = i * kWarpSize + lane(), byte = offset + packet * sizeof(uint4);
        if (kPackets % kWarpSize && packet >= kPackets) return;
        const uint4 x = *reinterpret_cast<const uint4*>(shared_memory() + byte);
        repeat<Blocks - 1>([&](int further) {
          const int other = (Cluster<Blocks>::rank() + 1 + further) % Blocks;
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];"
                       :
                       : "r"(in(other, address(byte))), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w),
                         "r"(in(other, barrier(round_)))
                       : "memory");
        });
      });
      sent_ += Bytes;
    }
  }

  // Waits for all warps of the cluster, and for what they have sent. After it, nothing is on its way to this block.
  __device__ void sync() {
    if constexpr (Blocks == 1) {
      __syncthreads();
    } else {
      __syncwarp();
      if (lane() < Blocks && lane() != Cluster<Blocks>::rank()) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
                     :
                     : "r"(in(lane(), barrier(round_))), "r"(sent_)
                     : "memory");
      }
      __syncwarp();
      meet<Warps>(kLastBarrier);
      while (!has_ended(round_)) {
      }
      __syncwarp();
      ++round_;
      sent_ = 0;
    }
  }

 private:
  static constexpr int kLastBarrier = 15;

  unsigned round_ = 0, sent_ = 0;

  __device__ static unsigned address(int byte) { return __cvta_generic_to_shared(shared_memory()) + byte; }
  __device__ static unsigned barrier(unsigned round) { return address(round % 2 * sizeof(i64)); }

  __device__ static unsigned in(int rank, unsigned address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
  }

  __device__ static bool has_ended(unsigned round) {
    unsigned ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(barrier(round)), "r"(round / 2 % 2)
                 : "memory");
    return ended;
  }
};
