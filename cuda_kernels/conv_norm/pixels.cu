// Convolves, and runs what follows on each pixel.
#include "conv_norm/pixel_convolution.cuh"
#include "conv_norm/pixel_tail.cuh"

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_pixels(const Strided<const Input, 5> x, const uint4* filters, Output* output, const Operands operands) {
  const Corner corner = own_corner();
  operands.stage(corner.sample);
  Patch::stage(x, corner);
  __syncthreads();

  run_tail(corner, output, [&](unsigned first) {
    const unsigned own = first + lane() % kFragment;
    const auto starts = array<kDown>([&](int m) { return Patch::start_of(own + m * kFragment); });
    return [=](int place) { return convolve(starts, place, filters); };
  });
}
