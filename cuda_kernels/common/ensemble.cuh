// Runs a kernel for each network of an ensemble, which is the grid's second dim.
#pragma once

#include "common/array.cuh"
#include "common/types.cuh"

// Among the 8-byte words of a struct, counted from its end, the pointers that differ from network to network.
template <int... Words>
struct Pointers {};

// A kernel's argument: the `Tensors` of the first network, and the bytes from each pointer to the next network's.
template <class Tensors, class Moving>
struct Ensemble;

template <class Tensors, int... Words>
struct Ensemble<Tensors, Pointers<Words...>> {
  Tensors first;
  i64 strides[sizeof...(Words)];

  __device__ Tensors own() const {
    Tensors tensors = first;
    char** const end = reinterpret_cast<char**>(&tensors + 1);
    int i = 0;
    ((end[-Words] += blockIdx.y * strides[i++]), ...);
    return tensors;
  }
};

template <class Tensors>
struct Ensemble<Tensors, Pointers<>> {
  Tensors first;

  __device__ const Tensors& own() const { return first; }
};
