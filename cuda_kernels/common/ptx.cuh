// The instructions that tiles are built from and that CUDA C++ has no word for. All need sm_80.
#pragma once

#include "common/types.cuh"

__device__ __forceinline__ unsigned char* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Like __syncthreads, but warps that run different code may meet at it.
__device__ __forceinline__ void meet() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A barrier for some of the warps. `number` is from 1 to 15.
template <int Warps>
__device__ __forceinline__ void meet(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(Warps * kWarpSize) : "memory");
}

// The nearest number with ten bits of mantissa. PTX does not say what the tensor cores do with the others.
__device__ __forceinline__ float round_to_tf32(float x) {
  unsigned bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
#endif
  return __uint_as_float(bits);
}

// Two floats, rounded to the 16-bit type T, in one word. CUDA's own functions for this compile five times slower.
template <class T>
__device__ __forceinline__ unsigned pack(float low, float high) {
  unsigned word;
  if constexpr (kSame<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

// x, brought into [-limit, limit]. NaN becomes one of the two ends.
__device__ __forceinline__ float clamp_magnitude(float x, float limit) {
#if __CUDA_ARCH__ >= 860
  asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return fminf(fmaxf(x, -limit), limit);
#endif
}

// c (16 x 8) += a b, over 16 values of type T, or over 8 in TF32 if T is float. a and b are in mma.sync's layout.
template <class T>
__device__ __forceinline__ void mma(float& c0, float& c1, float& c2, float& c3, const unsigned (&a)[4],
                                    const unsigned (&b)[2]) {
#define FUSION_MMA(shape, type)                                                                                     \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                           \
      : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<T, float>) {
    FUSION_MMA("m16n8k8", "tf32");
  } else if constexpr (kSame<T, __half>) {
    FUSION_MMA("m16n8k16", "f16");
  } else {
    FUSION_MMA("m16n8k16", "bf16");
  }
#undef FUSION_MMA
}

// Loads four 8 x 8 matrices of 16-bit values from shared memory. Lane 8 i + r names row r of matrix i.
template <bool Transposed>
__device__ __forceinline__ void load_matrices(unsigned& m0, unsigned& m1, unsigned& m2, unsigned& m3, const void* row) {
  const unsigned address = __cvta_generic_to_shared(row);
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3)
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m0), "=r"(m1), "=r"(m2), "=r"(m3)
                 : "r"(address)
                 : "memory");
  }
}
