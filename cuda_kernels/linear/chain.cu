// Takes tiles of rows through the layers of a narrow network, forward or backward. Activations stay on the chip.
//
// config.h has the `Layout`, which is a Chain; the `Tensors` that the kernel is given; and the `Program`.
#include "linear/chain.cuh"

#include "config.h"

extern "C" __global__ void __launch_bounds__(Layout::kWarps* kWarpSize, kBlocksPerSm)
    linear_chain(const i64 rows, const __grid_constant__ Tensors tensors) {
  Program program;
  program.stage_weights(tensors);
  for (int tile = blockIdx.x; i64(tile) * Layout::kTileRows < rows; tile += gridDim.x) {
    program.run(tensors, Layout{tile, rows});
    __syncwarp();  // or the compiler would load all weights before the loop, into more registers than there are
  }
  program.store_totals(tensors);
}
