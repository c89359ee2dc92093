// Adds up rows by their places in some tables, with results that do not depend on the order of the terms.
//
// The terms of an element become 64-bit integers, in a unit that its largest term sets. Integer sums are exact, so
// atomics may add them in any order. The kernel is launched once for each `Phase`, in turn.
//
// config.h has kThreads, kLanes for those that share a row, kUses, kWidth, kPicks, and the type of a `Term`.
#include "common/columns.cuh"
#include "config.h"

enum class Phase : i64 { kClear, kMeasure, kAdd, kFinish };

struct Table {
  unsigned* data;  // until the last phase, the bits of each element's largest magnitude
  i64 height;
  i64 first;  // the number of its first row, among those of all tables
};

// One lookup's places in a table, [samples, fields], and the rows that go there, [samples, fields, kWidth].
// With kPicks, each of the places' samples says which of the rows' it takes, or -1 for none, and how many times.
// A phase that goes through whole tables is given each of them once, and nothing else.
struct Use {
  Table table;
  Strided<const i64, 2> places;
  Strided<const Term, 3> rows;
  const i64* picks;
  const float* scales;
  i64 samples, fields, count;  // the samples of the rows, and the count of the places
  i64 first;                   // the number of its first place, among those of all uses
  i64 padding;                 // a place that gets nothing
};

// Without `owners`, each row of a table has a row of sums. With them, it takes that of one of the places that name it,
// so that a large table needs little more memory than its own.
struct Totals {
  u64* sums;
  unsigned* owners;
  i64 rows;  // of sums
  i64 bits;  // of a term, so that no sum overflows
};

constexpr unsigned kInfinity = 0x7f800000;
constexpr u64 kPlus = 1, kMinus = 1ull << 32;  // an element with an infinite term only notes their signs

// x times 2 to the power of n, in two steps, since that power may not be a float.
__device__ float shifted(float x, int n) {
  const auto power = [](int exponent) { return __int_as_float((exponent + 127) << 23); };
  return x * power(n / 2) * power(n - n / 2);
}

__device__ int shift_for(unsigned largest, const Totals& totals) { return int(totals.bits) + 126 - int(largest >> 23); }

__device__ void add(float x, unsigned largest, u64* sum, const Totals& totals) {
  if (largest < kInfinity) {
    atomicAdd(sum, u64(__float2ll_rn(shifted(x, shift_for(largest, totals)))));
  } else if (isinf(x)) {
    atomicOr(sum, x > 0.0f ? kPlus : kMinus);
  }
}

__device__ unsigned bits_of_sum(unsigned largest, u64 sum, const Totals& totals) {
  if (largest < kInfinity) return __float_as_uint(shifted(float(i64(sum)), -shift_for(largest, totals)));
  return largest > kInfinity || sum == (kPlus | kMinus) ? ~0u >> 1 : kInfinity | unsigned(sum == kMinus) << 31;
}

// Calls f(column, load(column)) for this lane's columns of a row, with several loads in flight.
template <class Load, class F>
__device__ void each_column(Load load, F f) {
  constexpr int kAhead = kWidth < 4 * kLanes ? ceil_div(kWidth, kLanes) : 4;
  for (int first = threadIdx.x % kLanes; first < kWidth; first += kAhead * kLanes) {
    const auto is_inside = [&](int k) { return kWidth % (kAhead * kLanes) == 0 || first + k * kLanes < kWidth; };
    const auto loaded = array<kAhead>([&](int k) { return load(is_inside(k) ? first + k * kLanes : first); });
    repeat<kAhead>([&](int k) {
      if (is_inside(k)) f(first + k * kLanes, loaded[k]);
    });
  }
}

template <class T>
struct WithLargest {
  T value;
  unsigned largest;
};

__device__ void finish(unsigned* row, const u64* sums, const Totals& totals) {
  each_column([&](int c) { return WithLargest<u64>{sums[c], row[c]}; },
              [&](int c, auto sum) { row[c] = bits_of_sum(sum.largest, sum.value, totals); });
}

// `count` words of 4 bytes, of which each of the `threads` takes four at a time.
__device__ void clear(void* memory, i64 count, i64 thread, i64 threads) {
  for (i64 i = thread; i < count / 4; i += threads) static_cast<Packet<unsigned, 4>*>(memory)[i] = {};
  if (thread < count % 4) static_cast<unsigned*>(memory)[count - 1 - thread] = 0;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    linear_table_sum(const Phase phase, const Totals totals, const __grid_constant__ Array<Use, kUses> uses) {
  const Use& use = uses[blockIdx.y];
  const Table& table = use.table;
  const i64 threads = i64(gridDim.x) * kThreads, thread = i64(blockIdx.x) * kThreads + threadIdx.x;
  const i64 i = u64(thread) / kLanes;
  if (phase == Phase::kClear) {
    clear(table.data, table.height * kWidth, thread, threads);
    if (totals.sums) clear(totals.sums, 2 * totals.rows * kWidth, blockIdx.y * threads + thread, gridDim.y * threads);
    return;
  }
  if (phase == Phase::kFinish && !totals.owners) {
    for (i64 row = i; row < table.height; row += threads / kLanes) {
      finish(table.data + row * kWidth, totals.sums + (table.first + row) * kWidth, totals);
    }
    return;
  }

  if (i >= use.count) return;
  const i64 sample = unsigned(i) / unsigned(use.fields), field = unsigned(i) % unsigned(use.fields);
  const i64 given = __ldg(use.places.address(sample, field)), place = given < 0 ? given + table.height : given;
  const i64 picked = kPicks ? __ldg(use.picks + sample) : sample;
  if (u64(place) >= u64(table.height) || picked < -1 || picked >= use.samples) return fail_on_index();
  if (place == use.padding || picked < 0) return;

  unsigned* const row = table.data + place * kWidth;
  const i64 joint = table.first + place;
  const unsigned number = use.first + i;
  if (phase == Phase::kFinish) {
    if (totals.owners[joint] == number) finish(row, totals.sums + i64(number) * kWidth, totals);
    return;
  }
  const float scale = kPicks ? __ldg(use.scales + sample) : 1.0f;
  const auto term = [&](int c) { return use.rows(picked, field, c) * scale; };
  if (phase == Phase::kMeasure) {
    if (totals.owners && threadIdx.x % kLanes == 0) totals.owners[joint] = number;  // any of them will do
    return each_column(term, [&](int c, float x) {
      if (x != 0.0f) atomicMax(row + c, __float_as_uint(x) << 1 >> 1);
    });
  }
  u64* const sums = totals.sums + (totals.owners ? i64(totals.owners[joint]) : joint) * kWidth;
  each_column([&](int c) { return WithLargest<float>{term(c), row[c]}; },
              [&](int c, auto x) {
                if (x.value != 0.0f) add(x.value, x.largest, sums + c, totals);
              });
}
