// Adds up rows by their places in a table, with a result that does not depend on the order of the terms.
//
// The terms of an element become 64-bit integers, in a unit that its largest term sets. Integer sums are exact, so
// atomics may add them in any order. The kernel is launched once for each `Phase`, in turn.
//
// config.h has kThreads, kRounds for the elements of a thread, kUses, kWidth, kPicks, and the type of a `Term`.
#include "common/columns.cuh"
#include "config.h"

enum class Phase : i64 { kClear, kMeasure, kAdd, kFinish };

// One lookup's places, [samples, fields], and the rows that go there, [samples, fields, kWidth].
// With kPicks, each of the places' samples says which of the rows' it takes, and how many times.
struct Use {
  Strided<const i64, 2> places;
  Strided<const Term, 3> rows;
  const i64* picks;
  const float* scales;
  i64 samples, fields, count;  // the samples of the rows, and the count of the places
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

__device__ unsigned bits_of_sum(unsigned largest, u64 sum, const Totals& totals) {
  if (largest < kInfinity) return __float_as_uint(scalbnf(float(i64(sum)), -shift_for(largest, totals)));
  return largest > kInfinity || sum == (kPlus | kMinus) ? ~0u >> 1 : kInfinity | unsigned(sum == kMinus) << 31;
}

// Each thread takes several elements, and starts the loads for all before it waits for one.
__device__ i64 index_of(int round) { return (i64(blockIdx.x) * kRounds + round) * kThreads + threadIdx.x; }

// `count` words of 4 bytes, which are aligned to four of them.
__device__ void clear(void* memory, i64 count) {
  repeat<kRounds>([&](int round) {
    const i64 first = 4 * index_of(round);
    unsigned* const words = static_cast<unsigned*>(memory) + first;
    if (first + 4 <= count) return void(*reinterpret_cast<Packet<unsigned, 4>*>(words) = {});
    for (int k = 0; first + k < count; ++k) words[k] = 0;
  });
}

// Where one term goes. If it does not count, all that is safe to read.
struct Target {
  bool counts;
  i64 place, column, number;

  __device__ i64 element() const { return place * kWidth + column; }
};

__device__ void finish(const Array<Target, kRounds>& targets, const Totals& totals) {
  const auto largest = array<kRounds>([&](int k) { return targets[k].counts ? totals.table[targets[k].element()] : 0; });
  const auto sums = array<kRounds>([&](int k) { return totals.sums[targets[k].number * kWidth + targets[k].column]; });
  repeat<kRounds>([&](int k) {
    if (targets[k].counts) totals.table[targets[k].element()] = bits_of_sum(largest[k], sums[k], totals);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    linear_table_sum(const Phase phase, const Totals totals, const __grid_constant__ Array<Use, kUses> uses) {
  if (phase == Phase::kClear) {
    clear(totals.table, totals.height * kWidth);
    return clear(totals.sums, 2 * totals.slots * kWidth);
  }
  if (phase == Phase::kFinish && !totals.owners) {
    const auto target = [&](int round) {
      const i64 i = index_of(round), row = min(i / kWidth, totals.height - 1);
      return Target{row == i / kWidth, row, i % kWidth, row};
    };
    return finish(array<kRounds>(target), totals);
  }

  const Use& use = uses[blockIdx.y];
  if (index_of(0) >= use.count * kWidth) return;
  Array<float, kRounds> terms = {};
  bool failed = false;
  auto targets = array<kRounds>([&](int round) {
    const i64 i = index_of(round), row = min(i / kWidth, use.count - 1), column = i % kWidth;
    const i64 sample = row / use.fields, field = row - sample * use.fields;
    const i64 given = __ldg(use.places.address(sample, field)), place = given < 0 ? given + totals.height : given;
    const i64 picked = kPicks ? __ldg(use.picks + sample) : sample;
    const bool has_row = u64(picked) < u64(use.samples), has_place = u64(place) < u64(totals.height);
    if (phase != Phase::kFinish && has_row) {
      terms[round] = use.rows(picked, field, column) * (kPicks ? __ldg(use.scales + sample) : 1.0f);
    }
    failed |= !has_row || !has_place;
    return Target{row == i / kWidth && place != use.padding, place, column, use.first + row};
  });
  if (failed) return fail_on_index();

  if (phase == Phase::kMeasure) {
    return repeat<kRounds>([&](int k) {
      const Target& to = targets[k];
      if (to.counts && totals.owners && to.column == 0) totals.owners[to.place] = to.number;  // any of them will do
      if (to.counts && terms[k] != 0.0f) atomicMax(totals.table + to.element(), __float_as_uint(terms[k]) << 1 >> 1);
    });
  }
  const auto slots = array<kRounds>([&](int k) {
    return totals.owners && targets[k].counts ? i64(totals.owners[targets[k].place]) : targets[k].place;
  });
  if (phase == Phase::kFinish) {
    repeat<kRounds>([&](int k) { targets[k].counts &= slots[k] == targets[k].number; });
    return finish(targets, totals);
  }
  const auto largest = array<kRounds>([&](int k) { return totals.table[targets[k].element()]; });
  repeat<kRounds>([&](int k) {
    if (!targets[k].counts || terms[k] == 0.0f) return;
    add(terms[k], largest[k], totals.sums + slots[k] * kWidth + targets[k].column, totals);
  });
}
