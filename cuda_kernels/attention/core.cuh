// What the two passes of the attention core share. A warp takes as many sequences as fill its fragments of rows.
#pragma once

#include "attention/attend.cuh"
#include "attention/batched.cuh"

#include "config.h"

constexpr int kWarps = 4;

using Core = Attend<Precision, kQueryFragments, kKeyFragments, fragments_in(kSize), fragments_in(kValueSize), kSoftmax>;

struct Problem {
  Batch<kDims> batch;
  i64 queries, keys, per_warp;
  Query q;
  Key k;
  Value v;
  ScoreOperands operands;
  const i64* seed;

  __device__ static i64 square() { return i64(blockIdx.x) * kWarps + threadIdx.x / kWarpSize; }
  __device__ i64 first() const { return square() * per_warp; }

  __device__ Core core() const {
    const int count = min(per_warp, batch.count - first());
    return {int(queries), int(keys), count, kDropout, {seed, 0, square() * kSquareRows}};
  }
};

// Where a lane's rows lie, among the queries or among the keys.
template <int Fragments>
struct Tokens {
  Place<kDims> places[Fragments][2];
  int tokens[Fragments][2], rows;

  __device__ Tokens(const Problem& problem, int each, int count) : rows(each * count) {
    repeat<Fragments, 2>([&](int m, int h) {
      const unsigned row = m * kFragment + lane_row() + h, sequence = row / unsigned(each);
      places[m][h] = problem.batch.place(problem.first() + min(int(sequence), count - 1));
      tokens[m][h] = row - sequence * each;
    });
  }

  template <int Columns, class T, int Pack>
  __device__ auto of(const Batched<T, kDims, Pack>& x) const {
    return array<Fragments>([&](int m) {
      const i64 first = x.offset(places[m][0], tokens[m][0]), step = x.offset(places[m][1], tokens[m][1]) - first;
      return lane_rows<Columns, Pack>(x.data + first, step, rows - m * kFragment, x.column_stride());
    });
  }

  template <int Columns, class X>
  __device__ auto source(const X& x) const {
    return [fragments = of<Columns>(x)](int m, int d) { return fragments[m].load(0, d); };
  }

  template <int Columns, class X>
  __device__ auto sink(const X& x) const {
    return [fragments = of<Columns>(x)](int m, int d, const Fragment<float>& fragment) {
      fragments[m].store(0, d, fragment);
    };
  }

  __device__ auto inputs(const Problem& problem) const {
    return [&](int m, int h, int query, int key, float product) {
      return problem.operands.inputs(places[m][h], query, key, product);
    };
  }
};
