// Tensors with any number of leading dims, each with a stride of its own, as kernel arguments.
#pragma once

#include "common/memory.cuh"
#include "common/types.cuh"

template <int Dims>
using Place = Array<unsigned, Dims>;

// The sizes of the leading dims. Their product is below 2^31.
template <int Dims>
struct Batch {
  i64 count, sizes[Dims];

  __device__ Place<Dims> place(unsigned index) const {
    Place<Dims> place;
    repeat<Dims - 1>([&](int i) {
      const unsigned size = sizes[Dims - 1 - i], rest = index / size;
      place[Dims - 1 - i] = index - rest * size;
      index = rest;
    });
    place[0] = index;
    return place;
  }
};

// A matrix at each place. `Pack` neighbours in a row can move together, and then the column stride is 1.
template <class T, int Dims, int Pack = 1>
struct Batched : Strided<T, Dims + 2> {
  __device__ i64 column_stride() const { return this->strides[Dims + 1]; }

  __device__ i64 offset(const Place<Dims>& place, int row, int column = 0) const {
    i64 sum = row * this->strides[Dims] + column * column_stride();
    repeat<Dims>([&](int i) { sum += place[i] * this->strides[i]; });
    return sum;
  }

  __device__ T& at(const Place<Dims>& place, int row, int column = 0) const {
    return this->data[offset(place, row, column)];
  }
};

// A matrix of one fragment of rows, of which each lane names its own two: `first`, and the one `step` further on.
template <int Columns, int Pack, class T>
__device__ __forceinline__ auto lane_rows(T* first, i64 step, int rows, i64 column_stride = 1) {
  using Rows = Global<T, kDynamic, Columns, kDynamic, (Pack > 1 ? 1 : kDynamic), Pack>;
  return Rows{first - lane_row() * step, {rows}, {}, {step}, {column_stride}};
}

// The tensors that a printed function reads, such as a score's masks. With none, there is still room for one.
template <int Dims, class... T>
struct Operands {
  static constexpr int kCount = sizeof...(T), kFirst = 3;

  Batched<void*, Dims> tensors[kCount + !kCount];  // their types are T

  // The function's arguments: the `first` ones, and then an element of each tensor.
  template <class... First>
  __device__ auto arguments(const Place<Dims>& place, int row, int column, First... first) const {
    Floats<sizeof...(First) + kCount> x = {{float(first)...}};
    [[maybe_unused]] int i = 0;
    ((x[sizeof...(First) + i] =
          float(reinterpret_cast<const T*>(tensors[i].data)[tensors[i].offset(place, row, column)]),
      ++i),
     ...);
    return x;
  }

  // Those of a score's function.
  __device__ Floats<kFirst + kCount> inputs(const Place<Dims>& place, int query, int key, float product) const {
    return arguments(place, query, key, product, query, key);
  }
};
