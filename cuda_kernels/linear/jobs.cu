// Runs independent jobs in one launch: wide layers, weight gradients, and the sums of partial results.
//
// config.h has the `Tensors` that the kernel is given, and `run_job`, which gives each job a range of thread blocks.
#include "linear/jobs.cuh"

#include "config.h"

extern "C" __global__ void __launch_bounds__(kJobThreads, 1)
    linear_jobs(const __grid_constant__ Tensors tensors) {
  run_job(tensors, blockIdx.x);
}
