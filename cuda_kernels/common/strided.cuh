// A tensor of any layout as a kernel argument: its address, and then a stride for each dim.
//
// Strides count elements, and are zero along a broadcast dim. In Python, `Config.strided` adds the fields.
#pragma once

#include "common/types.cuh"

// With a const T, nothing may write the tensor while the kernel runs. With void, the tensor is absent.
template <class T, int Dims>
struct Strided {
  T* data;
  i64 strides[Dims];

  // Indices that are left out at the end are zero.
  template <class... Index>
  __device__ T* address(Index... index) const {
    static_assert(sizeof...(Index) <= Dims);
    T* element = data;
    int dim = 0;
    ((element += index * strides[dim++]), ...);
    return element;
  }

  template <class... Index>
  __device__ float operator()(Index... index) const {
    static_assert(sizeof...(Index) == Dims);
    if constexpr (kSame<T, const T>) {
      return float(__ldg(address(index...)));
    } else {
      return float(*address(index...));
    }
  }

  __device__ float operator[](i64 i) const { return (*this)(i); }

  // For a vector that may be absent.
  __device__ float get(i64 i, float otherwise) const {
    if constexpr (!kAbsent) otherwise = (*this)(i);
    return otherwise;
  }

  __device__ void set(i64 i, float x) const {
    if constexpr (!kAbsent) *address(i) = T(x);
  }

  // Whether every row of a matrix can be read as packets of N.
  template <int N>
  __device__ bool packs() const {
    static_assert(Dims == 2);
    return strides[1] == 1 && strides[0] % N == 0 && reinterpret_cast<size_t>(data) % sizeof(Packet<T, N>) == 0;
  }

 private:
  static constexpr bool kAbsent = kSame<const T, const void>;
};

template <class T>
using Vector = Strided<const T, 1>;

template <class T>
using Matrix = Strided<const T, 2>;
