// How a factor of a product passes through shared memory. A round has `Count` x `Batch` fragments of it, which the
// warps fetch and cast together and all read. Two buffers from byte `Offset` on take turns.
#pragma once

#include "common/memory.cuh"

constexpr int kGemmWarps = 8, kGemmThreads = kGemmWarps * kWarpSize;

__device__ __forceinline__ int gemm_warp() { return threadIdx.x / kWarpSize % kGemmWarps; }

// Each warp fetches whole fragments.
template <class Matrix, class Precision, int Count, int Batch, int Offset, Side Use>
struct Staging {
  static constexpr int kFragments = Count * Batch, kPerWarp = ceil_div(kFragments, kGemmWarps);
  using Buffers = Shared<Precision, Offset, kFragments, Use>;

  __device__ static auto request(const Matrix& matrix, int first, int k) {
    return array<kPerWarp>([&](int i) { return matrix.request(first + index(i) / Batch, k + index(i) % Batch); });
  }

  template <class Requests>
  __device__ static void store(int buffer, const Requests& requests) {
    repeat<kPerWarp>([&](int i) {
      if (i * kGemmWarps + gemm_warp() < kFragments) Buffers().store(buffer, index(i), requests[i].get());
    });
  }

  __device__ static Fragment<Precision> load(int buffer, int m, int k) {
    return Buffers().template load<Use>(buffer, m * Batch + k);
  }

 private:
  __device__ static int index(int i) { return (i * kGemmWarps + gemm_warp()) % kFragments; }
};

// A `Global` with a row stride of 1, whose columns can be read in aligned packets of `Pack`.
template <class T, int Pack, class Matrix>
struct ByColumns : Matrix {};

template <class T, int Pack, class Matrix>
__device__ ByColumns<T, Pack, Matrix> by_columns(const Matrix& matrix) {
  return {matrix};
}

// For 16-bit products. A fragment has only 32 bytes of each column, and such short requests clog the way to the L2
// cache. So neighbouring threads fetch along a column, and the fragments are transposed as they leave shared memory.
template <class T, int Pack, class Matrix, class Precision, int Count, int Batch, int Offset, Side Use>
struct Staging<ByColumns<T, Pack, Matrix>, Precision, Count, Batch, Offset, Use> {
  static_assert(sizeof(Precision) == 2 && Pack >= 2 && (Count & (Count - 1)) == 0);
  static constexpr int kPerColumn = Count * kFragment / Pack, kPackets = Batch * kFragment * kPerColumn;
  static constexpr int kPerThread = ceil_div(kPackets, kGemmThreads), kQuads = 2 * Count;
  using Packed = Packet<unsigned, Pack * sizeof(T) / sizeof(unsigned)>;

  __device__ static auto request(const Matrix& matrix, int first, int k) {
    const i64 top = i64(first) * kFragment + row(0), left = i64(k) * kFragment + column(0);
    const T* const corner = matrix.data + top + left * *matrix.column_stride;
    const int height = min(*matrix.rows - top, i64(Count * kFragment));
    const int width = min(*matrix.columns - left, i64(Batch * kFragment));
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
      const unsigned line = column(i) / kFragment * kFragment + column(i) % 2 * 8 + column(i) % kFragment / 2;
      auto* const halves = reinterpret_cast<unsigned short*>(quad(buffer, line, h, row(i) / kFragment));
      unsigned short* const target = halves + row(i) % kFragment / 2;
      if constexpr (Pack == 2) {
        *target = pairs[0] >> 16 * h;
      } else {
        Packet<unsigned, Pack / 4> x;
        repeat<Pack / 4>([&](int j) { x.at[j] = __byte_perm(pairs[2 * j], pairs[2 * j + 1], h ? 0x7632 : 0x5410); });
        *reinterpret_cast<Packet<unsigned, Pack / 4>*>(target) = x;
      }
    });
  }

  __device__ static Fragment<Precision> load(int buffer, int m, int k) {
    Fragment<Precision> fragment;
    auto& x = fragment.words;
    const int fast = lane() / 8 % 2, slow = lane() / 16, line = lane() % 8;
    const auto at = [&](int h, int j) { return quad(buffer, line + 8 * j, h, m) + k * kFragment * kQuads; };
    if constexpr (Use == Side::kLeft) {
      load_matrices<true>(x[0][0], x[1][0], x[0][1], x[1][1], at(fast, slow));
    } else {
      load_matrices<true>(x[0][0], x[0][1], x[1][0], x[1][1], at(slow, fast));
    }
    return fragment;
  }

 private:
  // Where the thread's i-th packet starts, within the round.
  __device__ static unsigned thread() { return threadIdx.x % kGemmThreads; }
  __device__ static unsigned row(int i) { return (thread() % kPerColumn + i * kGemmThreads % kPerColumn) * Pack; }
  __device__ static unsigned column(int i) { return thread() / kPerColumn + i * kGemmThreads / kPerColumn; }
  __device__ static bool owns(int i) { return kPackets % kGemmThreads == 0 || column(i) < Batch * kFragment; }

  __device__ static unsigned pair(const Packed& x, int j) {
    if constexpr (kSame<T, Precision>) {
      return x.at[j];
    } else {
      Packet<T, Pack> values;
      memcpy(&values, &x, sizeof(values));
      return pack<Precision>(float(values.at[2 * j]), float(values.at[2 * j + 1]));
    }
  }

  // A line of shared memory is a column, the even ones of a fragment first. This is 16 bytes of it: the rows of
  // fragment m whose parity is h. The swizzle puts those of 8 lines in different banks.
  __device__ static uint4* quad(int buffer, unsigned line, int h, int m) {
    const int swizzle = line % 8 / ceil_div(8, kQuads);
    const int index = (buffer * Batch * kFragment + line) * kQuads + ((h * Count + m) ^ swizzle);
    return reinterpret_cast<uint4*>(shared_memory() + Offset) + index;
  }
};
