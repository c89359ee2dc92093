// The sums that thread blocks leave for a small kernel to finish.
#pragma once

#include "common/reduce.cuh"

constexpr int kFinishingWarps = 8;

// The threads that finish one sum: a warp, or for a long sum all the warps of a thread block.
struct Team {
  i64 index;
  unsigned size, member;

  __device__ Team(unsigned block, bool whole_block)
      : index(whole_block ? block : i64(block) * kFinishingWarps + threadIdx.x / kWarpSize),
        size(whole_block ? kFinishingWarps * kWarpSize : kWarpSize),
        member(threadIdx.x & (size - 1)) {}

  // Only the first member gets the result. A thread block may call it once.
  template <int N>
  __device__ Array<double, N> sum(const Array<double, N>& x) const {
    const auto sums = array<N>([&](int k) { return group_sum<kWarpSize>(x[k]); });
    return size == kWarpSize ? sums : sum_over_warps<kFinishingWarps>(sums);
  }
};

// [segments][channels][parts][Count]
template <int Count>
struct Partials {
  double* data;
  i64 segments, channels, parts;

  __device__ double* at(i64 segment, i64 channel, i64 part) const {
    return data + ((segment * channels + channel) * parts + part) * Count;
  }

  // The sums of term(i, partial) over the parts of `count` channels, `stride` apart, which i counts.
  // Here the channels of one segment follow those of the one before.
  template <class F>
  __device__ auto sum(const Team& team, i64 channel, unsigned count, i64 stride, F term) const {
    decltype(term(0, data)) sums = {};
#pragma unroll 2
    for (unsigned n = team.member; n < count * unsigned(parts); n += team.size) {
      const unsigned i = n / unsigned(parts);
      sums += term(i, at(0, channel + i * stride, n - i * unsigned(parts)));
    }
    return team.sum(sums);
  }
};

using Pair = Array<double, 2>;
