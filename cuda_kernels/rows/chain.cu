// Takes tiles of rows through the layers of a narrow network, forward or backward. Activations stay on the chip.
//
// config.h has the `Layout`, which is a Chain; the `Tensors` that the kernel is given; and the `Program`.
#include "common/ensemble.cuh"
#include "rows/chain.cuh"

#include "config.h"

#ifndef ENSEMBLE_POINTERS
#define ENSEMBLE_POINTERS
#endif
#ifndef CLUSTER
#define CLUSTER
#endif

extern "C" __global__ void CLUSTER __launch_bounds__(Layout::kWarps* kWarpSize, kBlocksPerSm)
    linear_chain(const i64 rows,
                 const __grid_constant__ Ensemble<Tensors, Pointers<ENSEMBLE_POINTERS>> arguments) {
  const Tensors& tensors = arguments.own();
  Program program;
  program.stage_weights(tensors);
  // A lambda around `run` would not always be inlined, and a warpgroup's products then wait for one another.
  const int first = blockIdx.x / Layout::kBlocks, clusters = gridDim.x / Layout::kBlocks;
  if (Layout::in_grid()) {
    for (int tile = first; i64(tile) * Layout::kTileRows < rows; tile += clusters) {
      program.run(tensors, Layout{tile, rows});
      __syncwarp();  // or the compiler would load all weights before the loop, into more registers than there are
    }
    if (Layout::kWarps > Layout::kGridWarps) return;
  } else {
    for (int tile = first; i64(tile) * Layout::kTileRows < rows; tile += clusters) {
      program.run_consumer_warp();
      __syncwarp();
    }
  }
  program.store_weight_grads(tensors);
}
