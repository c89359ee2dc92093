// The instructions that only this family needs.
#pragma once

#include "common/cluster.cuh"

// Transposes an 8 x 8 matrix of 16-bit values, of which each lane has a word.
__device__ __forceinline__ unsigned transpose_words(unsigned word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}
