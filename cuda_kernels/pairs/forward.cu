// products[sample, p] = x[i] . x[j], for each pair p = (i, j) of a sample's vectors x.
//
// A lane finds the address of one vector, or of two. The warp then loads them all as fragments, multiplies those on and
// above the diagonal, and picks the pairs from its square.
#include "pairs/pairs.cuh"

// Where one of the vectors is: in row `index[sample]` of a table, or without an index in row `sample` of a matrix.
// Its values lie side by side.
struct Source {
  const Element* data;
  i64 row_stride;
  const Index* index;
  i64 index_stride, height;
  i64 wraps;  // whether a negative index counts from the end
};

struct Storage {
  float squares[kWarps][kCells];
  Source sources[kVectors];
  Cell cells[kPairs + !kPairs];
};
static_assert(sizeof(Storage) <= kSharedBytes);

using Packed = Packet<Element, kPack>;

// A lane's part of a fragment, on its way. A null row gives zeros.
struct Request {
  Packed packets[2][4 / kPack];

  __device__ Fragment<float> get() const {
    return Fragment<float>::from([&](int h, int i) { return float(packets[h][i / kPack].at[i % kPack]); });
  }
};

// With `kKeeps`, `kept` gets the vectors. With `kPlaces`, `places` gets each one's row in its source.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    linear_pairs_forward(const __grid_constant__ Array<i64, kVectors * sizeof(Source) / sizeof(i64)> sources,
                         const Pairs pairs, const i64 samples, Product* const products, Kept* const kept,
                         i64* const places) {
  Storage& shared = *reinterpret_cast<Storage*>(shared_memory());
  // Lanes that read different arguments take turns, so that is done only once.
  for (int i = threadIdx.x; i < sizeof(sources) / sizeof(i64); i += kThreads) {
    reinterpret_cast<i64*>(shared.sources)[i] = sources[i];
  }
  pairs.each([&](int p, int i, int j) { shared.cells[p] = cell_of(min(i, j), max(i, j)); });
  __syncthreads();

  bool failed = false;
  each_sample(samples, [&](i64 sample) {
    // Null beyond the last vector, and for an index that is out of range.
    const auto addresses = array<ceil_div(kVectors, kWarpSize)>([&](int turn) -> size_t {
      const int vector = turn * kWarpSize + lane();
      if (vector >= kVectors) return 0;
      const Source& source = shared.sources[vector];
      i64 row = source.index ? i64(source.index[sample * source.index_stride]) : sample;
      if (source.wraps && row < 0) row += source.height;
      const bool is_valid = row >= 0 && row < source.height;
      failed |= !is_valid;
      if constexpr (kPlaces) places[sample * kVectors + vector] = row;
      return is_valid ? reinterpret_cast<size_t>(source.data + row * source.row_stride) : 0;
    });

    const auto request = [&](int k) {
      Array<Request, kSide> x;
      repeat<kSide, 2>([&](int m, int h) {
        const int owner = m % 2 * kFragment + lane_row() + h;
        const auto* const row = reinterpret_cast<const Element*>(__shfl_sync(kAllLanes, addresses[m / 2], owner));
        repeat<4 / kPack>([&](int p) {
          const int column = k * kFragment + lane_column() + p * kPack;
          x[m].packets[h][p] = row && column < kSize ? *reinterpret_cast<const Packed*>(row + column) : Packed{};
        });
      });
      return x;
    };
    Tile<float, 1, 1> sums[kSide][kSide] = {};
    pipeline<(kDepth > 1 && kSide < 3 && kPack > 1 ? 2 : 1)>(kDepth, request, [&](int k, const Array<Request, kSide>& x) {
      if constexpr (kKeeps) {
        const Global<Kept, kVectors, kSize, kSize, 1, kKeptPack> vectors = {kept + sample * (kVectors * kSize)};
        repeat<kSide>([&](int m) { vectors.store(m, k, x[m].get()); });
      }
      const auto factors = array<kSide>([&](int m) { return convert<Precision>(x[m].get()); });
      repeat<kSide, kSide>([&](int m, int n) {
        if (m > n) return;
        multiply_add<Precision>(sums[m][n], [&](int) { return factors[m]; }, [&](int) { return factors[n]; });
      });
    });

    if constexpr (kPairs > 0) {
      repeat<kSide, kSide>([&](int m, int n) {
        if (m <= n) Squares().store(warp() * kSide + m, n, sums[m][n].at[0][0]);
      });
      __syncwarp();
#pragma unroll 4
      for (int p = lane(); p < kPairs; p += kWarpSize) {
        products[sample * kPairs + p] = Product(shared.squares[warp()][shared.cells[p]]);
      }
      __syncwarp();
    }
  });
  if (failed) fail_on_index();
}
