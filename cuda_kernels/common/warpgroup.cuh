// Hopper's products by four warps at once, which run while the warps go on. They need sm_90a.
//
// The left factor is in registers, a fragment for each warp. The right one is a row of fragments in shared memory.
#pragma once

#include "common/mma.cuh"

constexpr int kWarpgroup = 4;

// What one instruction multiplies of a fragment: all of it in 16 bits, or half of its columns in TF32.
// Word (h, j) of all lanes is one of the 8 x 16-byte matrices that the instruction reads from shared memory.
struct Plane {
  unsigned words[2][2];
};

template <Side, class T>
__device__ __forceinline__ Array<Plane, 1> planes(const Fragment<T>& x) {
  return {{{{{x.words[0][0], x.words[0][1]}, {x.words[1][0], x.words[1][1]}}}}};
}

template <Side>
__device__ __forceinline__ Array<Plane, 2> planes(const Fragment<float>& x) {
  Array<Plane, 2> halves;
  repeat<2, 4>([&](int h, int i) { halves[i / 2].words[h][i % 2] = __float_as_uint(x(h, i)); });
  return halves;
}

template <Side side>
__device__ __forceinline__ Array<Plane, 2> planes(const Fragment<Tf32>& x) {
  return planes<side>(x.cut());
}

// Each factor's low part is in the place of the other's high one.
template <Side side>
__device__ __forceinline__ Array<Plane, 4> planes(const Fragment<Split<__nv_bfloat16>>& x) {
  const Plane low = planes<side>(x.low)[0], short_high = planes<side>(x.short_high)[0];
  const auto high = planes<side>(x.high);
  return {{side == Side::kLeft ? low : short_high, side == Side::kLeft ? short_high : low, high[0], high[1]}};
}

template <Side side>
__device__ __forceinline__ Array<Plane, 4> planes(const Fragment<Split<float>>& x) {
  const auto first = planes<side>(side == Side::kLeft ? x.low : x.high);
  const auto second = planes<side>(side == Side::kLeft ? x.high : x.low);
  return {{first[0], first[1], second[0], second[1]}};
}

template <class Precision, class T>
__device__ __forceinline__ auto left_planes(const Fragment<T>& x) {
  return planes<Side::kLeft>(convert<Precision>(x));
}

// One fragment of the terms of a right factor with N fragments of results, as the tensor cores read it.
template <class Precision, int N>
struct Strip {
  static constexpr int kPlanes = sizeof(left_planes<Precision>(Fragment<float>{})) / sizeof(Plane);

  unsigned words[kPlanes][N][4][kWarpSize];

  template <class T>
  __device__ void store(int n, const Fragment<T>& fragment) {
    const auto x = planes<Side::kRight>(convert<Precision>(fragment));
    repeat<kPlanes, 4>([&](int p, int i) { words[p][n][i][lane()] = x[p].words[i / 2][i % 2]; });
  }

  // Of a plane of that strip of an array in shared memory, whose address is `first` times 16 bytes.
  __device__ static u64 descriptor(unsigned first, int strip, int plane) {
    constexpr unsigned kAlongSum = kWarpSize * sizeof(unsigned) / 16, kAlongRow = 2 * kAlongSum;
    const unsigned offset = (strip * sizeof(Strip) + plane * sizeof(words[0])) / 16;
    return u64(kAlongRow) << 32 | (first + (offset | kAlongSum << 16));
  }
};

// Between a store to shared memory and the barrier after which a product or a bulk copy uses it.
__device__ __forceinline__ void publish_to_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts c = a b^T, or c += a b^T, on planes of the type T. The instruction names each register of c, and so
// patterns/rows/warpgroup.py has to write it.
template <class T, int N>
__device__ __forceinline__ void start_product(Tile<float, 1, N>& c, const Plane& a, u64 b, int adds);

// Keeps the compiler from moving a use of these registers across this point.
__device__ __forceinline__ void pin(Plane& x) {
  repeat<2, 2>([&](int h, int j) { asm volatile("" : "+r"(x.words[h][j])::"memory"); });
}

template <int N>
__device__ __forceinline__ void pin(Tile<float, 1, N>& x) {
  repeat<N, 8>([&](int n, int i) { asm volatile("" : "+f"(x.at[0][n].at[i / 4][i % 4])::"memory"); });
}

// sums += left right^T over a few fragments of terms, whose strips lie `Step` apart. All warps of a warpgroup must call
// this together. It calls meanwhile() while the tensor cores work.
template <int Step = 1, class Precision, int N, class Planes, int Terms, class F>
__device__ __forceinline__ void multiply_add_together(Tile<float, 1, N>& sums, Array<Planes, Terms>& left,
                                                      const Strip<Precision, N>* right, F meanwhile) {
  // The shuffle shows the compiler that all lanes agree, and it then computes each descriptor once for the warp.
  const unsigned first = __shfl_sync(kAllLanes, unsigned(__cvta_generic_to_shared(right) & 0x3ffff) / 16, 0);

  // The tensor cores round their sums toward zero. So a split product starts from nothing, with its small terms.
  Tile<float, 1, N> product;
  auto& target = kIsSplit<Precision> ? product : sums;
  bool adds = !kIsSplit<Precision>;
  const auto multiply = [&](auto type, int left_plane, int right_plane) {
    repeat<Terms>([&](int i) {
      start_product<decltype(type)>(target, left[i][left_plane], right->descriptor(first, i * Step, right_plane), adds);
      adds = true;
    });
  };
  const auto fence = [] { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); };

  repeat<Terms, Strip<Precision, N>::kPlanes>([&](int i, int p) { pin(left[i][p]); });
  if (adds) pin(sums);
  fence();
  if constexpr (kSame<Precision, Split<float>>) {
    repeat<4>([&](int p) { multiply(0.0f, p, p); });
    repeat<2>([&](int half) { multiply(0.0f, 2 + half, half); });
  } else if constexpr (kIsSplit<Precision>) {
    repeat<2>([&](int p) { multiply(__nv_bfloat16{}, p, p); });
    fence();  // since the shape changes
    repeat<2>([&](int half) { multiply(0.0f, 2 + half, 2 + half); });
  } else if constexpr (kSame<Precision, Tf32>) {
    repeat<2>([&](int half) { multiply(0.0f, half, half); });
  } else {
    multiply(Precision{}, 0, 0);
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(target);
  if (kIsSplit<Precision>) sums += product;
  pin(sums);
}
