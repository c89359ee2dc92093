// A grouped GEMM: independent problems in one launch, such as wide layers, weight gradients and sums of rows.
//
// config.h has the kernel's `Tensors`, and `run_problem`, which deals the thread blocks out to the problems.
#include "common/ensemble.cuh"
#include "gemm/grouped.cuh"

#include "config.h"

#ifndef ENSEMBLE_POINTERS
#define ENSEMBLE_POINTERS
#endif

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    linear_jobs(const __grid_constant__ Ensemble<Tensors, Pointers<ENSEMBLE_POINTERS>> arguments) {
  const Tensors& tensors = arguments.own();
  run_problem(tensors, blockIdx.x);
}
