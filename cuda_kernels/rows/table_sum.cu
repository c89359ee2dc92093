// Adds up rows by their places in a table, with a result that does not depend on the order of the terms.
//
// The terms of an element become 64-bit integers, in a unit that its largest term sets. Integer sums are exact, so
// atomics may add them in any order. The kernel is launched once for each `Phase`, in turn.
//
// config.h has kThreads, kUses, kWidth and the type of a `Term`.
#include "common/columns.cuh"
#include "config.h"

enum class Phase : i64 { kClear, kMeasure, kAdd, kFinish };

// One lookup's places, [samples, fields], and the rows that go there, [samples, fields, kWidth].
struct Use {
  Strided<const i64, 2> places;
  Strided<const Term, 3> rows;
  i64 fields, count;
  i64 first;    // the number of its first row, among those of all uses
  i64 padding;  // a place that gets nothing
};

// Without `owners`, each row of the table has a row of sums. With them, it takes that of one of the rows that go there,
// so that a large table needs little more memory than its own.
struct Totals {
  unsigned* table;  // until the last phase, the bits of each element's largest magnitude
  u64* sums;
  unsigned* owners;
  i64 height, slots;
  i64 bits;  // of a term, so that no sum overflows
};

constexpr unsigned kInfinity = 0x7f800000;
constexpr u64 kPlus = 1, kMinus = 1ull << 32;  // an element with an infinite term only notes their signs

__device__ int shift_for(unsigned largest, const Totals& totals) { return int(totals.bits) + 126 - int(largest >> 23); }

__device__ void add(float x, unsigned largest, u64* sum, const Totals& totals) {
  if (largest < kInfinity) {
    atomicAdd(sum, u64(__float2ll_rn(scalbnf(x, shift_for(largest, totals)))));
  } else if (isinf(x)) {
    atomicOr(sum, x > 0.0f ? kPlus : kMinus);
  }
}

__device__ void finish(i64 element, i64 slot_element, const Totals& totals) {
  const unsigned largest = totals.table[element];
  const u64 sum = totals.sums[slot_element];
  if (largest < kInfinity) {
    totals.table[element] = __float_as_uint(scalbnf(float(i64(sum)), -shift_for(largest, totals)));
  } else if (largest == kInfinity) {
    totals.table[element] = sum == kPlus ? kInfinity : sum == kMinus ? kInfinity | 1u << 31 : kInfinity | 1u << 22;
  }
}

// `count` words of 4 bytes, of which thread i has four.
__device__ void clear(void* memory, i64 count, i64 i) {
  unsigned* const words = static_cast<unsigned*>(memory) + 4 * i;
  if (4 * i + 4 <= count) return void(*reinterpret_cast<Packet<unsigned, 4>*>(words) = {});
  for (int k = 0; 4 * i + k < count; ++k) words[k] = 0;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    linear_table_sum(const Phase phase, const Totals totals, const __grid_constant__ Array<Use, kUses> uses) {
  const i64 i = i64(blockIdx.x) * kThreads + threadIdx.x;
  if (phase == Phase::kClear) {
    clear(totals.table, totals.height * kWidth, i);
    clear(totals.sums, 2 * totals.slots * kWidth, i);
    return;
  }
  if (phase == Phase::kFinish && !totals.owners) {
    if (i < totals.height * kWidth) finish(i, i, totals);
    return;
  }

  const Use& use = uses[blockIdx.y];
  const i64 row = i / kWidth, column = i % kWidth;
  if (row >= use.count) return;
  const i64 sample = row / use.fields, field = row - sample * use.fields;
  const i64 given = __ldg(use.places.address(sample, field)), place = given < 0 ? given + totals.height : given;
  if (u64(place) >= u64(totals.height)) return fail_on_index();
  if (place == use.padding) return;

  const i64 element = place * kWidth + column, number = use.first + row;
  if (phase == Phase::kFinish) {
    if (totals.owners[place] == number) finish(element, number * kWidth + column, totals);
    return;
  }
  const float x = use.rows(sample, field, column);
  if (phase == Phase::kMeasure) {
    if (totals.owners && column == 0) totals.owners[place] = number;  // any of them will do
    if (x != 0.0f) atomicMax(totals.table + element, __float_as_uint(x) & ~(1u << 31));
  } else if (x != 0.0f) {
    const i64 slot = totals.owners ? totals.owners[place] : place;
    add(x, totals.table[element], totals.sums + slot * kWidth + column, totals);
  }
}
