// A convolution of up to three dims, after which one warp has all channels of a pixel.
//
// A thread block copies the input that its box reads, its patch, to shared memory. A unit is one quad of channels at
// one tap, and a step multiplies two. patterns/conv_norm/pixels/plan.py lists them.
#pragma once

#include "conv_norm/pixels.cuh"
#include "conv_norm/word.cuh"

#include "conv_norm/factors.cuh"

constexpr int kQuads = ceil_div(kInputs, kQuad);

// It lies quad by quad, so that neighbouring cells read neighbouring banks. A quad of zeros follows.
struct Patch {
  static constexpr int kUnits = kQuads * kPatch.count(), kZeros = kQuads * kPlane;

  __device__ static void stage(const Strided<const Input, 5>& x, const Corner& corner) {
    constexpr int kAhead = 16 / kQuad;
    if (threadIdx.x == 0) shared()[kZeros] = {};
    const Three first = corner.cell * kStep + kFirst;
#pragma unroll 1
    for (unsigned start = threadIdx.x; start < kUnits; start += kAhead * kThreads) {
      const auto packets = array<kAhead>([&](int i) { return request(x, corner.sample, first, start + i * kThreads); });
      repeat<kAhead>([&](int i) {
        const unsigned unit = start + i * kThreads;
        if (unit >= kUnits) return;
        shared()[quad_of(unit) * kPlane + pixel_of(unit)] = quad([&](int k) {
          Packet<Input, kInputPack> packet;
          memcpy(&packet, &packets[i][k / kInputPack], sizeof(packet));
          return float(packet.at[k % kInputPack]);
        });
      });
    }
  }

  // Where that cell of the box begins to read.
  __device__ static unsigned start_of(unsigned cell) {
    return kPatch.index(kBox.place(min(cell, kBox.count() - 1)) * kStep);
  }

  // The unit that fills an odd step has an offset beyond the patch. An infinity times its zeros would be NaN.
  __device__ static MmaFactor factor(unsigned start, unsigned offset) {
    return MmaFactor::at(shared() + min(start + offset, kZeros));
  }

 private:
  using Bits = typename Word<sizeof(Input) * kInputPack>::Type;

  __device__ static uint4* shared() { return reinterpret_cast<uint4*>(shared_memory()); }

  // Neighbouring threads read neighbouring addresses.
  __device__ static unsigned quad_of(unsigned unit) { return kChannelsLast ? unit % kQuads : unit / kPatch.count(); }
  __device__ static unsigned pixel_of(unsigned unit) { return kChannelsLast ? unit / kQuads : unit % kPatch.count(); }

  __device__ static Array<Bits, kQuad / kInputPack> request(const Strided<const Input, 5>& x, unsigned sample,
                                                            Three first, unsigned unit) {
    const Three at = first + kPatch.place(pixel_of(unit));
    const int channel = quad_of(unit) * kQuad;
    const bool inside = unit < kUnits && kInput.has(at);
    const auto* const address = reinterpret_cast<const Bits*>(x.address(sample, channel, at.z, at.y, at.x));
    return gather<kQuad / kInputPack>(address, kInputPack == 1 ? x.strides[1] : 1, [&](int k) {
      return inside && (kInputs % kQuad == 0 || channel + k * kInputPack < kInputs);
    });
  }
};

// The convolution at one place of the cells that begin to read at `starts`. pixel_filters.cu has packed the filters.
__device__ __forceinline__ auto convolve(const Array<unsigned, kDown>& starts, int place, const uint4* filters) {
  const int first = kFirstSteps[place], end = kFirstSteps[place + 1];
  const uint4* next = filters + kFilterSteps[place] * kAcross * kWarpSize + lane();
  const auto request = [&] { return array<kAcross>([&](int n) { return __ldg(next + n * kWarpSize); }); };
  const auto offset_in = [](int step) { return kOffsets[2 * step + lane() / kFragment]; };

  Tile<float, kDown, kAcross> sums = {};
  auto pending = request();
  int offset = offset_in(first);
#pragma unroll 2
  for (int step = first; step < end; ++step) {
    const auto cells = array<kDown>([&](int m) { return Patch::factor(starts[m], offset); });
    const auto words = pending;
    next += kAcross * kWarpSize;
    pending = request();
    offset = offset_in(step + 1);
    repeat<kAcross>([&](int n) {
      const auto weights = MmaFactor::of(words[n]);
      repeat<kDown>([&](int m) {
        // The tensor cores round their sums toward zero, which would add up to more than float32's error.
        Fragment<float> product = {};
        multiply_add(kExact ? product : sums.at[m][n], cells[m], weights);
        if (kExact) sums.at[m][n] += product;
      });
    });
  }
  return sums;
}
