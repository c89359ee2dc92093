// Sums or averages the rows in each bag, for several calls of `embedding_bag` at once. Each call has a row of the grid.
//
// config.h has kThreads, kCalls, kWidth, kPack for the neighbours that move together, `Element` and `Index`.
#include "common/columns.cuh"
#include "config.h"

constexpr int kLanes = kWidth / kPack;  // of one bag
constexpr int kAhead = 4;               // rows whose loads a lane starts before it waits for one

// What the backward pass needs of each place: the place itself, its bag or -1 for padding, and its share of that.
struct Kept {
  i64* places;
  i64* bags;
  float* scales;
};

struct Call {
  Matrix<Element> table;
  Strided<const Index, 1> places, offsets;
  Vector<Element> weights;  // or null
  Element* sums;
  i64 height, count, bags, averages, padding;
  i64 first_kept;  // the number of its first place among those, or -1 if its table is not trained

  __device__ i64 place(i64 i) const { return __ldg(places.address(i)); }
  __device__ float weight(i64 i) const { return weights.data ? weights[i] : 1.0f; }

  // As in PyTorch's kernel, the first bag starts at 0 whatever its offset.
  __device__ i64 start(i64 bag) const { return bag == 0 ? 0 : bag < bags ? __ldg(offsets.address(bag)) : count; }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    linear_bags(const Kept kept, const __grid_constant__ Array<Call, kCalls> calls) {
  const Call& call = calls[blockIdx.y];
  const i64 thread = i64(blockIdx.x) * kThreads + threadIdx.x, bag = thread / kLanes;
  const int lane = thread % kLanes;
  if (bag >= call.bags) return;
  const i64 start = call.start(bag), end = call.start(bag + 1);
  if (start < 0 || start > end || end > call.count) return fail_on_index();

  using Piece = Packet<Element, kPack>;
  Array<float, kPack> sum = {};
  i64 members = 0;
  for (i64 first = start; first < end; first += kAhead) {
    const auto places = array<kAhead>([&](int k) { return call.place(min(first + k, end - 1)); });
    const auto weights = array<kAhead>([&](int k) { return call.weight(min(first + k, end - 1)); });
    bool failed = false;
    repeat<kAhead>([&](int k) { failed |= u64(places[k]) >= u64(call.height); });
    if (failed) return fail_on_index();
    const auto rows = array<kAhead>(
        [&](int k) { return *reinterpret_cast<const Piece*>(call.table.address(places[k], lane * kPack)); });
    repeat<kAhead>([&](int k) {
      if (first + k >= end || places[k] == call.padding) return;
      repeat<kPack>([&](int i) { sum[i] += weights[k] * float(rows[k].at[i]); });
      ++members;
    });
  }
  const float divisor = call.averages && members ? members : 1;
  Piece result;
  repeat<kPack>([&](int i) { result.at[i] = Element(sum[i] / divisor); });
  reinterpret_cast<Piece*>(call.sums)[thread] = result;

  for (i64 i = start + lane; call.first_kept >= 0 && i < end; i += kLanes) {
    const i64 place = call.place(i), at = call.first_kept + i;
    kept.places[at] = place;
    kept.bags[at] = place == call.padding ? -1 : bag;
    kept.scales[at] = call.weight(i) / divisor;
  }
}
