// Casts the weights of a chain, and copies them into the streams of weight_stream.cuh or weight_strips.cuh.
//
// A thread block takes one fragment of the rows of one weight. config.h has the kernel's
// `Tensors`, and `pack_weights`, which deals the thread blocks out to the weights.
#include "common/ensemble.cuh"
#include "common/memory.cuh"
#include "rows/weight_stream.cuh"
#include "rows/weight_strips.cuh"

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

template <int Columns, class To, class Weight>
__device__ __forceinline__ void pack_strips(const To& strips, const Weight& weight, int row) {
  for (int k = threadIdx.x / kWarpSize; k < fragments_in(Columns); k += kWarps) strips.store(row, k, weight.load(row, k));
}

#include "config.h"

#ifndef ENSEMBLE_POINTERS
#define ENSEMBLE_POINTERS
#endif

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize)
    linear_pack(const __grid_constant__ Ensemble<Tensors, Pointers<ENSEMBLE_POINTERS>> arguments) {
  const Tensors& tensors = arguments.own();
  pack_weights(tensors, blockIdx.x);
}
