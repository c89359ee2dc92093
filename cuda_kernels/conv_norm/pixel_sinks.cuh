// Where the results of pixel_tail.cuh go. config.h names one as `Sink`.
//
// Each is given a warp's cells at `kTogether` places that are neighbours in a row of the image.
#pragma once

#include "conv_norm/pixels.cuh"

constexpr int kResultFragments = fragments_in(kResultWidth);
constexpr i64 kResultPixels = kResult.count();
using Results = Array<Tile<float, kDown, kResultFragments>, kTogether>;

__device__ __forceinline__ bool is_channel(int n, int column) {
  return (n + 1) * kFragment <= kResultWidth || n * kFragment + column < kResultWidth;
}

// A warp's cells, from `first` in the box on, and a place in them.
struct Cells {
  Corner corner;
  unsigned first;
  Three place;

  // The index in the image of the pixel that lies so far beside that place, or -1.
  __device__ int pixel(int cell, int beside = 0) const {
    const Three at = corner.cell + kBox.place(first + cell);
    const Three pixel = kPools ? at : at * kWindow + place + Three{0, 0, beside};
    return first + cell < kBox.count() && kResult.has(pixel) ? kResult.index(pixel) : -1;
  }

  // Calls f(m, h, pixel) for those that the lane has computed.
  template <class F>
  __device__ void each_pixel(F f) const {
    repeat<kDown, 2>([&](int m, int h) {
      if (const int index = pixel(m * kFragment + h * 8 + lane() / 4); index >= 0) f(m, h, index);
    });
  }
};

// Images that are channels-last, or have one channel.
struct ByPixels {
  Output* images;

  __device__ void add(const Cells& cells, const Results& y) const {
    constexpr int kPack = kResultWidth % 4 ? 1 : 4;
    cells.each_pixel([&](int m, int h, int pixel) {
      Output* const start = images + (cells.corner.sample * kResultPixels + pixel) * kResultWidth + lane_column();
      repeat<kResultFragments, (kResultWidth < 4 ? kResultWidth : 4 / kPack)>([&](int n, int i) {
        Packet<Output, kPack> packet;
        repeat<kPack>([&](int j) { packet.at[j] = Output(y[0].at[m][n](h, i + j)); });
        if (is_channel(n, lane_column() + i)) reinterpret_cast<decltype(packet)*>(start + n * kFragment)[i] = packet;
      });
    });
  }

  __device__ void finish() const {}
};

// Contiguous images. The L2 cache is slow to write a part of a sector, and a lane's own pixels seldom fill one.
// So a warp turns them in shared memory, and then writes a run of 32 for one channel after another.
struct ByChannels {
  Output* images;

  __device__ void add(const Cells& cells, const Results& y) const {
    repeat<kDown / kTurned>([&](int turn) {
      const auto pixels = array<kRuns>([&](int run) {
        const int i = run * kWarpSize + lane();
        return i < kLength ? cells.pixel(turn * kTurned * kFragment + i / kTogether, i % kTogether) : -1;
      });
      repeat<kResultFragments>([&](int n) {
        __syncwarp();
        repeat<2 * kTurned, kTogether>([&](int eighth, int beside) {
          const auto& x = y[beside].at[turn * kTurned + eighth / 2][n].at[eighth % 2];
          quad(lane() % 4, (8 * eighth + lane() / 4) * kTogether + beside) = {{x[0], x[1], x[2], x[3]}};
        });
        __syncwarp();
        repeat<kRuns, 4>([&](int run, int t) {
          if (pixels[run] < 0) return;
          const Packet<float, 4> x = quad(t, run * kWarpSize + lane());
          Output* const start = images + cells.corner.sample * kResultWidth * kResultPixels + pixels[run];
          repeat<4>([&](int i) {
            if (is_channel(n, 4 * t + i)) start[(n * kFragment + 4 * t + i) * kResultPixels] = Output(x.at[i]);
          });
        });
      });
    });
  }

  __device__ void finish() const {}

 private:
  static constexpr int kTurned = kDown > 1 && kTogether == 1 ? 2 : 1;  // fragments at a time
  static constexpr int kLength = kTurned * kFragment * kTogether, kRuns = ceil_div(kLength, kWarpSize);

  // The padding keeps the four lanes of a pixel on different banks.
  __device__ static Packet<float, 4>& quad(int t, int pixel) {
    const auto quads = reinterpret_cast<Packet<float, 4>*>(shared_memory() + kTurningStart);
    return quads[(threadIdx.x / kWarpSize * 4 + t) * (kLength + 2) + pixel];
  }
};

// Each warp fills a row of `parts`, which pixel_totals.cu adds up.
struct Summed {
  Output* parts;
  Array<Floats<4>, kResultFragments> sums = {};

  __device__ void add(const Cells& cells, const Results& y) {
    cells.each_pixel([&](int m, int h, int) {
      repeat<kResultFragments, 4>([&](int n, int i) { sums[n][i] += y[0].at[m][n](h, i); });
    });
  }

  __device__ void finish() const {
    Output* const row = parts + (i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize) * kResultWidth;
    repeat<kResultFragments, 4>([&](int n, int i) {
      const float sum = group_sum<kWarpSize, 4>(sums[n][i]);
      if (lane() < 4 && is_channel(n, lane_column() + i)) row[n * kFragment + lane_column() + i] = sum;
    });
  }
};

// Likewise. A row has the means, the sums of the squared distances from those, and the number of pixels.
struct Moments {
  Output* parts;
  float count = 0;
  Array<Floats<4>, kResultFragments> means = {}, squares = {};

  // By Welford's method, which survives a large mean.
  __device__ void add(const Cells& cells, const Results& y) {
    cells.each_pixel([&](int m, int h, int) {
      const float share = __fdividef(1, ++count);
      repeat<kResultFragments, 4>([&](int n, int i) {
        const float x = y[0].at[m][n](h, i), distance = x - means[n][i];
        means[n][i] += distance * share;
        squares[n][i] += distance * (x - means[n][i]);
      });
    });
  }

  __device__ void finish() const {
    Output* const row = parts + (i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize) * (2 * kResultWidth + 1);
    const float total = group_sum<kWarpSize, 4>(count), share = count / max(total, 1.0f);
    if (lane() == 0) row[2 * kResultWidth] = total;
    repeat<kResultFragments, 4>([&](int n, int i) {
      const float first = __shfl_sync(kAllLanes, means[n][i], lane() % 4);  // which keeps a constant's mean exact
      const float mean = first + group_sum<kWarpSize, 4>(share * (means[n][i] - first)), distance = means[n][i] - mean;
      const float sum = group_sum<kWarpSize, 4>(squares[n][i] + count * distance * distance);
      if (lane() >= 4 || !is_channel(n, lane_column() + i)) return;
      row[n * kFragment + lane_column() + i] = mean;
      row[kResultWidth + n * kFragment + lane_column() + i] = sum;
    });
  }
};
