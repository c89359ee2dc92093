// Runs a row program on each pixel of a box, a pool, and another program. It stores or reduces the result.
#pragma once

#include "conv_norm/pixel_sinks.cuh"

// `source(first)` is for a warp's cells from `first` in the box on. It gives a function from a place to its pixels.
template <class Source>
__device__ __forceinline__ void run_tail(const Corner& corner, Output* output, Source source) {
  Sink sink = {output};
  constexpr int kOwn = kDown * kFragment;
#pragma unroll 1
  for (unsigned first = threadIdx.x / kWarpSize * kOwn; first < kBox.count(); first += kWarps * kOwn) {
    const auto given = source(first);
    const auto pixels = [&](int place) { return before_pool(given(place)); };
    if constexpr (kPools) {
      decltype(pixels(0)) pooled = {};
#pragma unroll 1
      for (int place = 0; place < kWindow.count(); ++place) {
        const auto join = [&](auto x) { return Floats<1>{{place ? Pool::of(x[0], x[1]) : x[1]}}; };
        pooled = map<kDown, kPooledWidth>(join, pooled, pixels(place));
      }
      sink.add({corner, first}, array<kTogether>([&](int) { return after_pool(pooled); }));
    } else {
#pragma unroll 1
      for (int place = 0; place < kWindow.count(); place += kTogether) {
        const auto results = array<kTogether>([&](int i) { return after_pool(pixels(place + i)); });
        sink.add({corner, first, kWindow.place(place)}, results);
      }
    }
  }
  sink.finish();
}
