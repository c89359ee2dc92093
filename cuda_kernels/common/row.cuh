// A row of `Width` values, held in the registers of `Lanes` neighbouring lanes.
//
// The row is cut into packets of `Pack` values, which are dealt to the lanes in turn, so that a
// group's accesses are contiguous. `Pack` divides `Width`. The last round of packets may be
// incomplete: its spare elements load as zero and take no part in stores or dot products.
// `AllPack` promises that every matrix can be read in packets, which spares the test and the slow path.
#pragma once

#include "common/types.cuh"
#include "common/warp.cuh"

template <int Width, int Lanes, int Pack, bool AllPack = false>
struct RowLayout {
  static constexpr int kPackets = ceil_div(Width, Lanes * Pack);
  static constexpr int kElements = kPackets * Pack;
  static constexpr int kPadded = kElements * Lanes;
  using Part = Floats<kElements>;  // one lane's share of a row

  __device__ static int lane() { return threadIdx.x % Lanes; }
  __device__ static int column(int e) { return (e / Pack * Lanes + lane()) * Pack + e % Pack; }
  __device__ static bool holds(int e) { return (e / Pack + 1) * Lanes * Pack <= Width || column(e) < Width; }

  // From an aligned, contiguous row.
  template <class T>
  __device__ __forceinline__ static Part load(const T* row, bool present = true) {
    Part part;
#pragma unroll
    for (int e = 0; e < kElements; e += Pack) {
      Packet<T, Pack> packet = {};
      if (present && holds(e)) packet = *reinterpret_cast<const Packet<T, Pack>*>(row + column(e));
#pragma unroll
      for (int i = 0; i < Pack; ++i) part[e + i] = float(packet.at[i]);
    }
    return part;
  }

  // Rows `first`, `first + step`, ... of any matrix. Those from `end` on load as zeros.
  template <int N, class T>
  __device__ __forceinline__ static void load(Part (&parts)[N], const Matrix<T>& matrix, i64 first, int step, i64 end) {
    if (AllPack || matrix.template packs<Pack>()) {
#pragma unroll
      for (int r = 0; r < N; ++r) {
        const i64 row = first + r * step;
        parts[r] = load(matrix.address(row), row < end);
      }
      return;
    }
#pragma unroll
    for (int r = 0; r < N; ++r) {
      const i64 row = first + r * step;
#pragma unroll
      for (int e = 0; e < kElements; ++e) parts[r][e] = row < end && holds(e) ? matrix(row, column(e)) : 0.0f;
    }
  }

  template <class T>
  __device__ __forceinline__ static Part load(const Matrix<T>& matrix, i64 row) {
    Part parts[1];
    load(parts, matrix, row, 0, row + 1);
    return parts[0];
  }

  // To an aligned, contiguous row.
  template <class T>
  __device__ __forceinline__ static void store(T* row, const Part& part) {
#pragma unroll
    for (int e = 0; e < kElements; e += Pack) {
      Packet<T, Pack> packet;
#pragma unroll
      for (int i = 0; i < Pack; ++i) packet.at[i] = T(part[e + i]);
      if (holds(e)) *reinterpret_cast<Packet<T, Pack>*>(row + column(e)) = packet;
    }
  }

  // This lane's share of a dot product.
  __device__ __forceinline__ static float partial_dot(const Part& a, const Part& b) {
    float sum = 0.0f;
#pragma unroll
    for (int e = 0; e < kElements; ++e) {
      if (holds(e)) sum = fmaf(a[e], b[e], sum);
    }
    return sum;
  }

  __device__ __forceinline__ static float dot(const Part& a, const Part& b) {
    return group_sum<Lanes>(partial_dot(a, b));
  }

  // y += scale * x
  __device__ __forceinline__ static void add_scaled(Part& y, float scale, const Part& x) {
#pragma unroll
    for (int e = 0; e < kElements; ++e) y[e] = fmaf(scale, x[e], y[e]);
  }
};
