// How a factor of a product passes through shared memory. A round has `Count` x `Batch` blocks of it, which the warps
// fetch and cast together and all read. Two buffers from byte `Offset` on take turns.
#pragma once

#include "common/memory.cuh"

constexpr int kJobWarps = 8, kJobThreads = kJobWarps * kWarpSize;

__device__ __forceinline__ int job_warp() { return threadIdx.x / kWarpSize % kJobWarps; }

// Each warp fetches whole blocks.
template <class Matrix, class Precision, int Count, int Batch, int Offset, Side Use>
struct Staging {
  static constexpr int kBlocks = Count * Batch, kPerWarp = ceil_div(kBlocks, kJobWarps);
  using Buffers = Shared<Precision, Offset, kBlocks, Use>;

  __device__ static auto request(const Matrix& matrix, int first, int k) {
    return array<kPerWarp>([&](int i) { return matrix.request(first + index(i) / Batch, k + index(i) % Batch); });
  }

  template <class Requests>
  __device__ static void store(int buffer, const Requests& requests) {
    repeat<kPerWarp>([&](int i) {
      if (i * kJobWarps + job_warp() < kBlocks) Buffers().store(buffer, index(i), requests[i].get());
    });
  }

  __device__ static Block<Precision> load(int buffer, int m, int k) {
    return Buffers().template load<Use>(buffer, m * Batch + k);
  }

 private:
  __device__ static int index(int i) { return (i * kJobWarps + job_warp()) % kBlocks; }
};

// A `Global` with a row stride of 1, whose columns can be read in aligned packets of `Pack`.
template <class T, int Pack, class Matrix>
struct ByColumns : Matrix {};

template <class T, int Pack, class Matrix>
__device__ ByColumns<T, Pack, Matrix> by_columns(const Matrix& matrix) {
  return {matrix};
}

// For 16-bit products. A block has only 32 bytes of each column, and such short requests clog the way to the L2
// cache. So neighbouring threads fetch along a column, and the blocks are transposed as they leave shared memory.
template <class T, int Pack, class Matrix, class Precision, int Count, int Batch, int Offset, Side Use>
struct Staging<ByColumns<T, Pack, Matrix>, Precision, Count, Batch, Offset, Use> {
  static_assert(sizeof(Precision) == 2 && Pack >= 2 && (Count & (Count - 1)) == 0);
  static constexpr int kPerColumn = Count * kBlock / Pack, kPackets = Batch * kBlock * kPerColumn;
  static constexpr int kPerThread = ceil_div(kPackets, kJobThreads), kQuads = 2 * Count;
  using Packed = Packet<unsigned, Pack * sizeof(T) / sizeof(unsigned)>;

  __device__ static auto request(const Matrix& matrix, int first, int k) {
    const i64 top = i64(first) * kBlock + row(0), left = i64(k) * kBlock + column(0);
    const T* const corner = matrix.data + top + left * *matrix.column_stride;
    const int height = min(*matrix.rows - top, i64(Count * kBlock));
    const int width = min(*matrix.columns - left, i64(Batch * kBlock));
    return array<kPerThread>([&](int i) {
      const int down = row(i) - row(0), across = column(i) - column(0);
      const auto* const address = reinterpret_cast<const Packed*>(corner + down + i64(across) * *matrix.column_stride);
      return owns(i) && down < height && across < width ? *address : Packed{};
    });
  }

  __device__ static void store(int buffer, const Array<Packed, kPerThread>& requests) {
    repeat<kPerThread, 2>([&](int i, int h) {
      if (!owns(i)) return;
      const auto pairs = array<Pack / 2>([&](int j) { return pair(requests[i], j); });
      const unsigned line = column(i) / kBlock * kBlock + column(i) % 2 * 8 + column(i) % kBlock / 2;
      auto* const halves = reinterpret_cast<unsigned short*>(quad(buffer, line, h, row(i) / kBlock));
      unsigned short* const target = halves + row(i) % kBlock / 2;
      if constexpr (Pack == 2) {
        *target = pairs[0] >> 16 * h;
      } else {
        Packet<unsigned, Pack / 4> x;
        repeat<Pack / 4>([&](int j) { x.at[j] = __byte_perm(pairs[2 * j], pairs[2 * j + 1], h ? 0x7632 : 0x5410); });
        *reinterpret_cast<Packet<unsigned, Pack / 4>*>(target) = x;
      }
    });
  }

  __device__ static Block<Precision> load(int buffer, int m, int k) {
    Block<Precision> block;
    auto& x = block.words;
    const int fast = lane() / 8 % 2, slow = lane() / 16, line = lane() % 8;
    const auto at = [&](int h, int j) { return quad(buffer, line + 8 * j, h, m) + k * kBlock * kQuads; };
    if constexpr (Use == Side::kLeft) {
      load_matrices<true>(x[0][0], x[1][0], x[0][1], x[1][1], at(fast, slow));
    } else {
      load_matrices<true>(x[0][0], x[0][1], x[1][0], x[1][1], at(slow, fast));
    }
    return block;
  }

 private:
  // Where the thread's i-th packet starts, within the round.
  __device__ static unsigned thread() { return threadIdx.x % kJobThreads; }
  __device__ static unsigned row(int i) { return (thread() % kPerColumn + i * kJobThreads % kPerColumn) * Pack; }
  __device__ static unsigned column(int i) { return thread() / kPerColumn + i * kJobThreads / kPerColumn; }
  __device__ static bool owns(int i) { return kPackets % kJobThreads == 0 || column(i) < Batch * kBlock; }

  __device__ static unsigned pair(const Packed& x, int j) {
    if constexpr (kSame<T, Precision>) {
      return x.at[j];
    } else {
      Packet<T, Pack> values;
      memcpy(&values, &x, sizeof(values));
      return pack<Precision>(float(values.at[2 * j]), float(values.at[2 * j + 1]));
    }
  }

  // A line of shared memory is a column, the even ones of a block first. This is 16 bytes of it: the rows of block m
  // whose parity is h. The swizzle puts those of 8 lines in different banks.
  __device__ static uint4* quad(int buffer, unsigned line, int h, int m) {
    const int swizzle = line % 8 / ceil_div(8, kQuads);
    const int index = (buffer * Batch * kBlock + line) * kQuads + ((h * Count + m) ^ swizzle);
    return reinterpret_cast<uint4*>(shared_memory() + Offset) + index;
  }
};
