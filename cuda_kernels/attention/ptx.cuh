// The instructions that only this family needs.
#pragma once

#include "common/ptx.cuh"

// Transposes an 8 x 8 matrix of 16-bit values, of which each lane has a word.
__device__ __forceinline__ unsigned transpose_words(unsigned word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// `Size` thread blocks that can write to each other's shared memory. More than one needs sm_90.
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
