// Matrices in global and in shared memory, read and written by blocks. Indices count blocks.
#pragma once

#include "common/product.cuh"

constexpr i64 kDynamic = -1;

// A size or stride that is either part of the type or given when the kernel is launched.
template <i64 N>
struct Extent {
  i64 given;

  __device__ auto operator*() const {
    if constexpr (N == kDynamic) {
      return given;
    } else if constexpr (N < 1 << 15) {  // so that the product of two fits as well
      return int(N);
    } else {
      return N;
    }
  }
};

// How an element of type T is moved, and which block holds it.
template <class T>
struct Stored {
  using Bits = T;
  using Element = float;
};

template <>
struct Stored<__half> {
  using Bits = unsigned short;
  using Element = __half;
};

template <>
struct Stored<__nv_bfloat16> {
  using Bits = unsigned short;
  using Element = __nv_bfloat16;
};

// A strided matrix in global memory, as a kernel argument. Outside it, loads give zeros and stores do nothing, except
// that a row stride of zero repeats the row without end.
//
// `Pack` neighbours move together: up to 4 in a row if the column stride is 1, or else up to 2 in a column. Their
// addresses must be aligned to that, and the size along that axis must be a multiple of it.
template <class T, i64 Rows, i64 Columns, i64 RowStride, i64 ColumnStride, int Pack>
struct Global {
  using Bits = typename Stored<T>::Bits;
  using Element = typename Stored<T>::Element;
  using Packed = Packet<Bits, Pack>;

  Bits* data;
  Extent<Rows> rows;
  Extent<Columns> columns;
  Extent<RowStride> row_stride;
  Extent<ColumnStride> column_stride;

  template <Side = Side::kLeft>
  __device__ Block<Element> load(int m, int n) const {
    Bits x[2][4];
    each_packet(m, n, [&](Bits* address, bool inside, int h, int i) {
      const Packed packet = inside ? *reinterpret_cast<const Packed*>(address) : Packed{};
      repeat<Pack>([&](int p) { x[h + kDown * p][i + kAcross * p] = packet.at[p]; });
    });
    if constexpr (kSame<Element, float>) {
      return Block<float>::from([&](int h, int i) { return float(x[h][i]); });
    } else {
      Block<Element> block;
      repeat<2, 2>([&](int h, int j) { block.words[h][j] = x[h][j] | unsigned(x[h][j + 2]) << 16; });
      return block;
    }
  }

  template <class From>
  __device__ void store(int m, int n, const Block<From>& block) const {
    write(m, n, convert<Element>(block), [](Bits* address, const Packed& x) { *reinterpret_cast<Packed*>(address) = x; });
  }

  // Atomic, for float only.
  __device__ void add(int m, int n, const Block<float>& block) const {
    write(m, n, block, [](Bits* address, const Packed& x) { add_to_global(address, x); });
  }

  // The matrix of the same kind that starts `elements` further on.
  __device__ Global shifted(i64 elements) const { return {data + elements, rows, columns, row_stride, column_stride}; }

 private:
  static constexpr int kAcross = ColumnStride == 1, kDown = !kAcross;

  // Calls f(address, whether it is in the matrix, h, i) for each of the lane's packets. (h, i) is its first element.
  template <class F>
  __device__ void each_packet(int m, int n, F f) const {
    constexpr int kHeight = kDown ? Pack : 1, kWidth = kAcross ? Pack : 1;
    const auto row = decltype(*rows)(m) * kBlock + lane_row();
    const auto column = decltype(*columns)(n) * kBlock + lane_column();
    Bits* const first = data + i64(row) * *row_stride + i64(column) * *column_stride;
    repeat<2 / kHeight, 4 / kWidth>([&](int down, int across) {
      const int h = down * kHeight, i = across * kWidth;
      const bool inside = (RowStride == 0 || row + h < *rows) && column + i < *columns;
      f(first + h * *row_stride + i * *column_stride, inside, h, i);
    });
  }

  template <class F>
  __device__ void write(int m, int n, const Block<Element>& block, F f) const {
    static_assert(RowStride != 0);
    each_packet(m, n, [&](Bits* address, bool inside, int h, int i) {
      Packed packet;
      repeat<Pack>([&](int p) {
        if constexpr (kSame<Element, float>) {
          packet.at[p] = block(h + kDown * p, i + kAcross * p);
        } else {
          packet.at[p] = block.bits(h + kDown * p, i + kAcross * p);
        }
      });
      if (inside) f(address, packet);
    });
  }
};

// Whole blocks in shared memory, `Columns` of them to a row, from byte `Offset` on. They can be read as they are or
// transposed, both without bank conflicts. With `Transposed`, `load` sees the transpose of what `store` wrote.
template <class T, int Offset, int Columns, bool Transposed = false>
struct Shared {
  __device__ Shared<T, Offset, Columns, !Transposed> transposed() const { return {}; }

  template <Side side = Side::kLeft>
  __device__ Block<T> load(int m, int n) const {
    const unsigned* const words = Transposed ? start(n, m) : start(m, n);
    Block<T> block;
    if constexpr (kSame<T, float> && Transposed) {
      repeat<4>([&](int i) {
        const auto pair = *reinterpret_cast<const Packet<float, 2>*>(words + swizzled(lane_column() + i, lane_row()));
        repeat<2>([&](int h) { block.at[h][i] = pair.at[h]; });
      });
    } else if constexpr (kSame<T, float>) {
      repeat<2>([&](int h) {
        const auto row = *reinterpret_cast<const Packet<float, 4>*>(words + swizzled(lane_row() + h, lane_column()));
        repeat<4>([&](int i) { block.at[h][i] = row.at[i]; });
      });
    } else {
      // Word (h, j) of all lanes is an 8 x 8 matrix, and its transpose is word (j, h) of the transposed block.
      auto& x = block.words;
      const int matrix = lane() / 8, swapped = matrix / 2 + matrix % 2 * 2;
      const unsigned* const row = words + ((side == Side::kLeft) == Transposed ? matrix : swapped) * 32 + lane() % 8 * 4;
      if constexpr (side == Side::kLeft) {
        load_matrices<Transposed>(x[0][0], x[1][0], x[0][1], x[1][1], row);
      } else {
        load_matrices<Transposed>(x[0][0], x[0][1], x[1][0], x[1][1], row);
      }
    }
    return block;
  }

  template <class From>
  __device__ void store(int m, int n, const Block<From>& given) const {
    static_assert(!Transposed);
    const Block<T> block = convert<T>(given);
    unsigned* const words = start(m, n);
    if constexpr (kSame<T, float>) {
      repeat<2>([&](int h) {
        const Packet<float, 4> row = {{block(h, 0), block(h, 1), block(h, 2), block(h, 3)}};
        *reinterpret_cast<Packet<float, 4>*>(words + swizzled(lane_row() + h, lane_column())) = row;
      });
    } else {
      repeat<2, 2>([&](int h, int j) { words[(2 * h + j) * kWarpSize + lane()] = block.words[h][j]; });
    }
  }

 private:
  __device__ static unsigned* start(int m, int n) {
    return reinterpret_cast<unsigned*>(shared_memory() + Offset + (m * Columns + n) * kBlock * kBlock * sizeof(T));
  }

  __device__ static int swizzled(int row, int column) { return (row * kBlock + column) ^ (row / 4 * 8) ^ (row & 2) * 8; }
};
