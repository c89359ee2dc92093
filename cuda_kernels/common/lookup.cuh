// A matrix whose rows are looked up in a table: row r is table[place(r, 0)], table[place(r, 1)], ... side by side.
#pragma once

#include "common/columns.cuh"

// Places that a tensor lists, `Count` for each row. With `Wraps`, a negative one counts from the end.
template <int Count, bool Wraps>
struct Listed {
  static constexpr int kCount = Count;
  static constexpr bool kMayFail = true;

  const i64* index;
  i64 rows, row_stride, column_stride;

  __device__ i64 operator()(i64 row, int field, i64 height) const {
    const i64 place = row < rows ? __ldg(index + row * row_stride + field * column_stride) : 0;
    return Wraps && place < 0 ? place + height : place;
  }
};

// Each place in turn for `Times` rows. With a `Period`, they start again after that many.
template <int Times, int Period>
struct Counted {
  static constexpr int kCount = 1;
  static constexpr bool kMayFail = false;

  i64 first_row, rows;

  __device__ i64 operator()(i64 row, int, i64) const {
    const u64 place = u64(first_row + row) / Times;
    if constexpr (Period > 0) return place % Period;
    return place;
  }
};

// Goes through the packets of a fragment whose rows are in a table, which is `Width` wide.
//
// A place that is out of range is not followed, and fails the launch as in PyTorch's kernels. That happens only once
// the walk is over, since a branch after each fragment would keep the next one's loads from starting.
template <int Width, int Pack, class Places>
struct TableWalk {
  const Places& places;
  i64 height;
  mutable bool failed = false;

  __device__ ~TableWalk() {
    if (failed) fail_on_index();
  }

  // Calls f(h, p, inside, place, column) for packet p of the lane's row h.
  template <class F>
  __device__ void each_packet(int m, int n, F f) const {
    repeat<2, 4 / Pack>([&](int h, int p) {
      const i64 row = i64(m) * kFragment + lane_row() + h;
      const int column = n * kFragment + lane_column() + p * Pack;
      const i64 place = places(row, min(column / Width, Places::kCount - 1), height);
      const bool is_row = row < places.rows, is_valid = !Places::kMayFail || (place >= 0 && place < height);
      failed |= is_row && !is_valid;
      f(h, p, is_row && is_valid && column < Width * Places::kCount, place, column % Width);
    });
  }
};

// A kernel argument. `Pack` neighbours move together, as in a `Global`. Outside the matrix, loads give zeros.
template <class T, int Width, int Pack, class Places>
struct Lookup {
  const T* table;
  i64 height, row_stride, column_stride;
  Places places;

  struct Request {
    Packet<T, Pack> packets[2][4 / Pack];

    __device__ Fragment<float> get() const {
      return Fragment<float>::from([&](int h, int i) { return float(packets[h][i / Pack].at[i % Pack]); });
    }
  };

  struct Reader {
    const Lookup& from;
    TableWalk<Width, Pack, Places> walk;

    __device__ Request request(int m, int n) const {
      Request x;
      walk.each_packet(m, n, [&](int h, int p, bool inside, i64 place, int column) {
        const T* const first = from.table + place * from.row_stride + column * (Pack > 1 ? 1 : from.column_stride);
        x.packets[h][p] = inside ? *reinterpret_cast<const Packet<T, Pack>*>(first) : Packet<T, Pack>{};
      });
      return x;
    }
  };

  __device__ Reader reader() const { return {*this, {places, height}}; }
};

struct Pick {
  i64 place;
  float weight;
};

// An operand of the code that picks a row. Integers stay exact.
template <class T>
__device__ __forceinline__ auto operand(const Matrix<T>& x, i64 row, int column) {
  if constexpr (kSame<T, i64>) {
    return __ldg(x.address(row, column));
  } else {
    return x(row, column);
  }
}

// Like a `Lookup`, but each of its `Fields` is a weighted sum of `Terms` rows, and `pick(row, field, term)` says which.
template <class T, int Width, int Pack, int Fields, int Terms, bool Wraps>
struct LookupSum {
  const T* table;
  i64 height, row_stride, column_stride, rows;

  struct Request {
    Fragment<float> sums;
    __device__ Fragment<float> get() const { return sums; }
  };

  template <class F>
  struct Reader {
    const LookupSum& from;
    F pick;

    __device__ Request request(int m, int n) const {
      Fragment<float> sums = {};
      bool failed = false;
#pragma unroll(Pack > 1 ? 4 : 2)  // so that a lane has 8 or 16 loads in flight
      for (int term = 0; term < Terms; ++term) {
        repeat<2, 4 / Pack>([&](int h, int p) {
          // Outside the matrix, a lane picks for an element that is inside, and loads nothing.
          const i64 row = i64(m) * kFragment + lane_row() + h;
          const int column = n * kFragment + lane_column() + p * Pack;
          const Pick picked = pick(min(row, from.rows - 1), min(column / Width, Fields - 1), term);
          const i64 place = Wraps && picked.place < 0 ? picked.place + from.height : picked.place;
          const bool is_valid = u64(place) < u64(from.height);
          const bool inside = is_valid && row < from.rows && column < Width * Fields;
          const T* const first = from.table + place * from.row_stride + column % Width * (Pack > 1 ? 1 : from.column_stride);
          const auto x = inside ? *reinterpret_cast<const Packet<T, Pack>*>(first) : Packet<T, Pack>{};
          repeat<Pack>([&](int i) { sums.at[h][p * Pack + i] += (inside ? picked.weight : 0.0f) * float(x.at[i]); });
          failed |= !is_valid;
        });
      }
      if (failed) fail_on_index();
      return {sums};
    }
  };

  template <class F>
  __device__ Reader<F> reader(F pick) const {
    return {*this, pick};
  }
};
