// A grouped GEMM: independent problems in one launch, such as wide layers, weight gradients and sums of rows.
//
// config.h has `run_problem`, and the kernel's `Tensors`: the first thread block of each problem, and an array with the
// arguments of each kind of problem.
#include "common/ensemble.cuh"
#include "gemm/grouped.cuh"

template <class Problem, int Count>
__device__ __forceinline__ Problem problem_at(const Problem (&problems)[Count], int index);

#include "config.h"

#ifndef ENSEMBLE_POINTERS
#define ENSEMBLE_POINTERS
#endif

using Moving = Pointers<ENSEMBLE_POINTERS>;

template <class Problem, int Count>
__device__ __forceinline__ Problem problem_at(const Problem (&problems)[Count], int index) {
  if constexpr (Count > 1 && kSame<Moving, Pointers<>>) return problems[index];
  // An ensemble has a copy of the argument, which an index would move to local memory.
  Problem found = problems[0];
  repeat<Count - 1>([&](int i) {
    if (index == i + 1) found = problems[i + 1];
  });
  return found;
}

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    linear_jobs(const __grid_constant__ Ensemble<Tensors, Moving> arguments) {
  const Tensors& tensors = arguments.own();
  unsigned problem = 0, start = 0;
  repeat<sizeof(tensors.starts) / sizeof(i64)>([&](int i) {
    if (blockIdx.x >= unsigned(tensors.starts[i])) problem = i, start = tensors.starts[i];
  });
  run_problem(tensors, problem, blockIdx.x - start);
}
