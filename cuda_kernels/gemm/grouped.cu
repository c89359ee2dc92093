// A grouped GEMM: independent problems in one launch, such as wide layers, weight gradients and sums of rows.
//
// config.h has the kernel's `Tensors`, and `run_problem`, which deals the thread blocks out to the problems.
#include "gemm/grouped.cuh"

#include "config.h"

extern "C" __global__ void __launch_bounds__(kGemmThreads, 1)
    linear_jobs(const __grid_constant__ Tensors tensors) {
  run_problem(tensors, blockIdx.x);
}
