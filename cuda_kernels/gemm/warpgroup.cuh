// Hopper's products by four warps at once, and its bulk copies. Both run while the warps go on. They need sm_90a.
//
// The left factor is in registers, a fragment for each warp. The right one is a row of fragments in shared memory.
#pragma once

#include "common/fragment.cuh"

// What one instruction multiplies of a fragment: all of it in 16 bits, or half of its columns in TF32.
// Word (h, j) of all lanes is one of the 8 x 16-byte matrices that the instruction reads from shared memory.
struct Plane {
  unsigned words[2][2];
};

constexpr int kPlaneBytes = sizeof(Plane) * kWarpSize;

// Describes the planes of a row of fragments, which follow one another in shared memory.
__device__ __forceinline__ unsigned long long describe_planes(const void* first) {
  constexpr unsigned long long kAlongSum = kPlaneBytes / 4, kAlongRow = kPlaneBytes / 2;
  return (__cvta_generic_to_shared(first) & 0x3ffff) / 16 | kAlongSum / 16 << 16 | kAlongRow / 16 << 32;
}

// Keeps the compiler from moving a use of these registers across this point.
__device__ __forceinline__ void pin(Plane& x) {
  repeat<2, 2>([&](int h, int j) { asm volatile("" : "+r"(x.words[h][j])::"memory"); });
}

__device__ __forceinline__ void pin(Fragment<float>& x) {
  repeat<2, 4>([&](int h, int i) { asm volatile("" : "+f"(x.at[h][i])::"memory"); });
}

// Between a store to shared memory and the barrier after which a product reads it.
__device__ __forceinline__ void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Lives in shared memory, and goes through phases. One ends when its arrivals and its copies are all there.
struct Barrier {
  unsigned long long state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory"); }

  // Arrives, and starts a copy from global to shared memory.
  template <class T>
  __device__ void copy(T& target, const T& source) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], %3, [%0];" ::"r"(address(this)),
        "r"(address(&target)), "l"(__cvta_generic_to_global(&source)), "n"(sizeof(T))
        : "memory");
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

 private:
  __device__ static unsigned address(const void* x) { return __cvta_generic_to_shared(x); }
};
