// A matrix whose rows are looked up in a table: row r is table[index[r, 0]], table[index[r, 1]], ... side by side.
#pragma once

#include "common/columns.cuh"

// A kernel argument. The table is `Width` wide, and the index `Count`. With `Wraps`, a negative index counts from the
// end. `Pack` neighbours move together, as in a `Global`. Outside the matrix, loads give zeros.
template <class T, int Width, int Count, int Pack, bool Wraps>
struct Lookup {
  const T* table;
  i64 height, row_stride, column_stride;
  const i64* index;
  i64 rows, index_row_stride, index_column_stride;

  struct Request {
    Packet<T, Pack> packets[2][4 / Pack];

    __device__ Fragment<float> get() const {
      return Fragment<float>::from([&](int h, int i) { return float(packets[h][i / Pack].at[i % Pack]); });
    }
  };

  // An index that is out of range is not followed, and fails the launch as in PyTorch's kernels. That happens only once
  // the reader is done, since a branch after each fragment would keep the next one's loads from starting.
  struct Reader {
    const Lookup& from;
    mutable bool failed = false;

    __device__ ~Reader() {
      if (failed) fail_on_index();
    }

    __device__ Request request(int m, int n) const {
      Request x;
      repeat<2, 4 / Pack>([&](int h, int p) {
        const i64 row = i64(m) * kFragment + lane_row() + h;
        const int column = n * kFragment + lane_column() + p * Pack, field = min(column / Width, Count - 1);
        const bool is_row = row < from.rows;
        i64 place = is_row ? from.index[row * from.index_row_stride + field * from.index_column_stride] : 0;
        if (Wraps && place < 0) place += from.height;
        const bool is_valid = place >= 0 && place < from.height;
        failed |= is_row && !is_valid;
        const T* const first = from.table + place * from.row_stride + column % Width * (Pack > 1 ? 1 : from.column_stride);
        const bool inside = is_row && is_valid && column < Width * Count;
        x.packets[h][p] = inside ? *reinterpret_cast<const Packet<T, Pack>*>(first) : Packet<T, Pack>{};
      });
      return x;
    }
  };

  __device__ Reader reader() const { return {*this}; }
};
