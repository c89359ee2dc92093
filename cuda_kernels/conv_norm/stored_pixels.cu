// Runs what follows a convolution on each pixel of its stored result.
#include "conv_norm/pixel_tail.cuh"

using Pack = Packet<Input, kInputPack>;

// A cell beyond the box or the image reads a real one in its place, and the sink leaves it out.
__device__ __forceinline__ Three first_pixel(const Corner& corner, unsigned cell) {
  const Three at = corner.cell + kBox.place(min(cell, kBox.count() - 1));
  return Three{min(at.z, kResult.z - 1), min(at.y, kResult.y - 1), min(at.x, kResult.x - 1)} * kWindow;
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    conv_norm_stored_pixels(const Strided<const Input, 5> x, Output* output, const Operands operands) {
  const Corner corner = own_corner();
  operands.stage(corner.sample);
  __syncthreads();

  run_tail(corner, output, [&](unsigned first) {
    const auto starts = array<2 * kDown>([&](int eighth) {
      const Three at = first_pixel(corner, first + 8 * eighth + lane() / 4);
      return x.address(corner.sample, lane_column(), at.z, at.y, at.x);
    });
    return [=](int place) {
      const Three at = kWindow.place(place);
      const i64 offset = x.address(0, 0, at.z, at.y, at.x) - x.data, stride = kInputPack == 1 ? x.strides[1] : 1;
      Tile<float, kDown, kAcross> pixels;
      repeat<2 * kDown, kAcross>([&](int eighth, int n) {
        repeat<4 / kInputPack>([&](int i) {
          const int column = n * kFragment + i * kInputPack;
          const bool is_real = (n + 1) * kFragment <= kInputs || column + lane_column() < kInputs;
          const auto* const address = reinterpret_cast<const Pack*>(starts[eighth] + offset + column * stride);
          const Pack pack = is_real ? *address : Pack{};
          repeat<kInputPack>([&](int j) { pixels.at[eighth / 2][n].at[eighth % 2][i * kInputPack + j] = pack.at[j]; });
        });
      });
      return pixels;
    };
  });
}
