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
  const auto each_tile = [&](auto run) {
    const int clusters = gridDim.x / Layout::kBlocks;
    for (int tile = blockIdx.x / Layout::kBlocks; i64(tile) * Layout::kTileRows < rows; tile += clusters) {
      run(Layout{tile, rows});
      __syncwarp();  // or the compiler would load all weights before the loop, into more registers than there are
    }
  };
  if (Layout::in_grid()) {
    each_tile([&](Layout tile) { program.run(tensors, tile); });
    if (Layout::kWarps > Layout::kGridWarps) return;
  } else {
    each_tile([&](Layout) { program.run_consumer_warp(); });
  }
  program.store_weight_grads(tensors);
}
