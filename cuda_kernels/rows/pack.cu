// Copies the weights of a chain into the streams of weight_stream.cuh, in the type that they have there.
//
// A thread block takes one fragment of the rows of one weight. config.h has the kernel's
// `Tensors`, and `pack_weights`, which deals the thread blocks out to the weights.
#include "common/memory.cuh"
#include "rows/weight_stream.cuh"

constexpr int kWarps = 8;

// The row's fragments go to every `step`-th place from `first` on.
template <class T, int Columns, class Weight>
__device__ __forceinline__ void pack(uint4* streams, const Weight& weight, int row, int first, int step) {
  for (int k = threadIdx.x / kWarpSize; k < fragments_in(Columns); k += kWarps) {
    const Packed<T> x = {convert<T>(weight.load(row, k))};
    uint4* const to = streams + (first + k * step) * Packed<T>::kSize + lane();
    repeat<Packed<T>::kPieces>([&](int i) { to[i * kWarpSize] = x.pieces[i]; });
  }
}

#include "config.h"

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    linear_pack(uint4* streams, const __grid_constant__ Tensors tensors) {
  pack_weights(streams, tensors, blockIdx.x);
}
