// Convolves, and runs a row program on each pixel, a pool, and another program. It stores or reduces the result.
#include "conv_norm/pixel_sinks.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_pixels(const Strided<const Input, 5> x, const uint4* filters, Output* output, const Operands operands) {
  const Corner corner = {blockIdx.x / kBoxes.count(), kBoxes.place(blockIdx.x % kBoxes.count()) * kBox};
  operands.stage(corner.sample);
  Patch::stage(x, corner);
  __syncthreads();

  Sink sink = {output};
  constexpr int kOwn = kDown * kFragment;
#pragma unroll 1
  for (unsigned first = threadIdx.x / kWarpSize * kOwn; first < kBox.count(); first += kWarps * kOwn) {
    const unsigned own = first + lane() % kFragment;
    const auto starts = array<kDown>([&](int m) { return Patch::start_of(own + m * kFragment); });
    const auto pixels = [&](int place) { return before_pool(convolve(starts, place, filters)); };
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
