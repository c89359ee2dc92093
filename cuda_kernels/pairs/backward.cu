// grad_x = g x + g^T x, where a sample's square g has each pair's gradient in that pair's cell, and zeros elsewhere.
//
// These are eager's two products. One product with g + g^T would give an infinity where those give NaN.
// The warp takes `kColumns` fragments of x's columns at a time, which share each cast of g.
#include "pairs/pairs.cuh"

constexpr unsigned short kNone = 0xffff;
constexpr int kAtOnce = 12;  // the gradients that a lane has in flight

struct Storage {
  float squares[kWarps][kCells];
  Cell cells[kPairs];
  unsigned short next[kPairs], first[kCells];  // for each cell, a list of its pairs
};
static_assert(sizeof(Storage) <= kSharedBytes);

// Links equal pairs in their order, and leaves only the first of them with a cell. Gives whether there are any.
__device__ __forceinline__ bool link_repeats(Storage& shared) {
  for (int cell = threadIdx.x; cell < kCells; cell += kThreads) shared.first[cell] = kNone;
  __syncthreads();
  if (warp() == 0) {
    for (int start = (kPairs - 1) / kWarpSize * kWarpSize; start >= 0; start -= kWarpSize) {
      const int p = start + lane();
      const unsigned cell = p < kPairs ? shared.cells[p] : kNone;
      const unsigned equal = __match_any_sync(kAllLanes, cell), later = equal >> lane() >> 1;
      if (p < kPairs) shared.next[p] = later ? p + __ffs(later) : shared.first[cell];
      __syncwarp();
      if (p < kPairs && lane() == __ffs(equal) - 1) shared.first[cell] = p;
      __syncwarp();
    }
  }
  __syncthreads();
  bool repeats = false;
  for (int p = threadIdx.x; p < kPairs; p += kThreads) {
    if (shared.first[shared.cells[p]] == p) continue;
    shared.cells[p] = kNone;
    repeats = true;
  }
  return __syncthreads_or(repeats);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    linear_pairs_backward(const Pairs pairs, const i64 samples, const Matrix<Product> grad, Kept* const kept,
                          Element* const grad_vectors) {
  Storage& shared = *reinterpret_cast<Storage*>(shared_memory());
  float* const square = shared.squares[warp()];
  for (int cell = lane(); cell < kCells; cell += kWarpSize) square[cell] = 0.0f;  // each sample fills the same ones
  pairs.each([&](int p, int i, int j) { shared.cells[p] = cell_of(i, j); });
  __syncthreads();
  const bool repeats = kMayRepeat && link_repeats(shared);

  each_sample(samples, [&](i64 sample) {
#pragma unroll 1
    for (int start = lane(); start < kPairs; start += kAtOnce * kWarpSize) {
      const auto grads = array<kAtOnce>([&](int i) {
        const int p = start + i * kWarpSize;
        return p < kPairs ? grad(sample, p) : 0.0f;
      });
      repeat<kAtOnce>([&](int i) {
        const int p = start + i * kWarpSize;
        if (p < kPairs && shared.cells[p] != kNone) square[shared.cells[p]] = grads[i];
      });
    }
#pragma unroll 1
    for (int p = lane(); repeats && p < kPairs; p += kWarpSize) {
      if (shared.cells[p] == kNone) continue;
      for (int q = shared.next[p]; q != kNone; q = shared.next[q]) square[shared.cells[p]] += grad(sample, q);
    }
    __syncwarp();

    const i64 offset = sample * (kVectors * kSize);
    const Global<Kept, kSize, kVectors, 1, kSize, kKeptPack> turned = {kept + offset};
    const Global<Element, kVectors, kSize, kSize, 1, kPack> results = {grad_vectors + offset};
    const int top = warp() * kSide;
#pragma unroll 1
    for (int column = 0; column < kDepth; column += kColumns) {
      Tile<float, kSide, kColumns> sums = {};
      const auto request = [&](int k) { return array<kColumns>([&](int n) { return turned.request(column + n, k); }); };
      pipeline<(kSide > 1 ? 2 : 1)>(kSide, request, [&](int k, const auto& x) {
        const auto factors = array<kColumns>([&](int n) { return convert<Precision>(x[n].get()); });
        const auto right = [&](int n) { return factors[n]; };
        multiply_add<Precision>(sums, [&](int m) { return Squares().load(top + m, k); }, right);
        multiply_add<Precision>(sums, [&](int m) { return Squares().transposed().load(m, top + k); }, right);
      });
      repeat<kSide, kColumns>([&](int m, int n) { results.store(m, column + n, sums.at[m][n]); });
      __syncwarp();  // in this loop, or the compiler would keep all casts of g in registers
    }
  });
}
