// The parts of a chain kernel. patterns/rows/chain.py lists, in config.h, the calls that a tile of rows goes through.
//
// The warps of a thread block form a grid. Each has `RowFragments` of the tile's rows and a share of every value's
// columns. With one column of warps, a value goes to the next layer in registers; with more, through shared memory.
//
// The same warps sum the weights' gradients, unless there are `ConsumerWarps` more for that. Then the grid has
// registers to spare and can do with fewer columns, and one kind of warp multiplies while the other runs an epilogue.
//
// With few rows, the columns of warps go on through a cluster of `Blocks`, which then has one tile. Each thread block
// reads only its own part of the weights, and sends its results to the others. Any further warps only stage weights.
// Where that leaves schedulers idle, each warp has `Twins` that do the same, but for their shares of a product's terms.
//
// With many rows on Hopper, four warps of a column of the grid may multiply `Together`, as a warpgroup.
#pragma once

#include "common/cluster.cuh"
#include "common/columns.cuh"
#include "common/layer_norm.cuh"
#include "common/memory.cuh"
#include "common/noise.cuh"
#include "common/row_reduce.cuh"
#include "common/row_sum.cuh"
#include "rows/weight_stream.cuh"
#include "rows/weight_strips.cuh"

template <class>
constexpr bool kIsTile = false;
template <class T, int M, int N>
constexpr bool kIsTile<Tile<T, M, N>> = true;

// A matrix in global memory with the rows of one tile for each thread block, for a value that shared memory cannot hold.
template <class Matrix>
struct Parked : Matrix {};

template <class Matrix>
__device__ Parked<Matrix> parked(const Matrix& matrix) {
  return {matrix};
}

template <class Precision, int WarpRows, int WarpColumns, int RowFragments, int ConsumerWarps, int Blocks, int Twins,
          bool Together>
struct Chain {
  static constexpr int kGridWarps = WarpRows * WarpColumns * Twins, kWarps = kGridWarps + ConsumerWarps;
  static constexpr int kGradWarps = ConsumerWarps ? ConsumerWarps : kWarps;
  static constexpr int kTileFragments = WarpRows * RowFragments;
  static constexpr int kTileRows = kTileFragments * kFragment;
  static constexpr int kBlocks = Blocks, kOwners = Blocks * WarpColumns;  // of a row's columns

  template <int Width>
  static constexpr int kShare = ceil_div(fragments_in(Width), kOwners);

  // What one warp has of a value.
  template <class T, int Width>
  using Part = Tile<T, RowFragments, kShare<Width>>;

  int tile;
  i64 rows;
  mutable Exchange<Blocks, kGridWarps> exchange;

  __device__ static bool in_grid() { return block_warp() < kGridWarps; }

  // Those that this thread block takes of so many rows. It is not part of a cluster.
  __device__ static int own_tiles(i64 rows) { return ((rows - 1) / kTileRows - blockIdx.x) / gridDim.x + 1; }

  // A barrier for all warps, after the weights are staged.
  __device__ static void start() { Exchange<Blocks, kGridWarps>::start(); }

  // One for the warps of the grid, unless there are consumer warps.
  __device__ void sync() const { exchange.sync(); }

  // Copies a weight to shared memory, in the type that it has there. In a cluster, that is the rows for its columns.
  template <int Rows, int Columns, class To, class From>
  __device__ static void stage(const To& to, const From& from) {
    constexpr int kDown = fragments_in(Rows) < WarpColumns * kShare<Rows> ? fragments_in(Rows) : WarpColumns * kShare<Rows>;
    constexpr int kAcross = fragments_in(Columns), kCount = kDown * kAcross, kRounds = ceil_div(kCount, kWarps);
    const auto index = [](int round) { return round * kWarps + block_warp(); };
    pipeline<(kRounds < 4 ? kRounds : 4)>(
        kRounds,
        [&](int round) { return from.request(first_column<Rows>() + index(round) / kAcross, index(round) % kAcross); },
        [&](int round, const auto& x) {
          if (index(round) < kCount) to.store(index(round) / kAcross, index(round) % kAcross, x.get());
        });
  }

  // Starts to bring the rows of this thread block's next tile into the L2 cache. They must be contiguous.
  template <int Width, class Matrix>
  __device__ void prefetch_next(const Matrix& matrix) const {
    constexpr int kLine = 128 / sizeof(*matrix.data), kLines = ceil_div(kTileRows * Width, kLine);
    const i64 first = i64(tile + gridDim.x) * kTileRows * Width;
    repeat<ceil_div(kLines, kGridWarps * kWarpSize)>([&](int round) {
      const int line = round * kGridWarps * kWarpSize + threadIdx.x;
      if (line < kLines && first + line * kLine < rows * Width) prefetch(matrix.data + first + line * kLine);
    });
  }

  // The start of a sum. Split products are added outside the tensor cores, and the compiler drops an addition of -0.
  template <int Width>
  __device__ static Part<float, Width> zero() {
    return filled<Width>(kIsSplit<Precision> ? -0.0f : 0.0f);
  }

  template <int Width>
  __device__ static Part<float, Width> filled(float x) {
    return make<Width>([&](int, int) { return Fragment<float>::from([&](int, int) { return x; }); });
  }

  // y += value weight^T, where the value is `Depth` wide. `Ahead` fragments of that are in flight at a time.
  // With `Apart`, no other warp fills the time that this one would wait for its own last product. With `Shares`,
  // each twin adds only its own terms, and `add_twins` has to follow. `As` is the chain's precision, or a finer one.
  template <class As, int Width, int Depth, int Ahead, bool Apart = false, int Shares = 1, class Value, class Weight>
  __device__ void multiply_add(Part<float, Width>& y, const Value& value, const Weight& weight) const {
    if (!has_column<Width>(0)) return;
    constexpr int kTerms = ceil_div(fragments_in(Depth), Shares);
    const int first = Shares > 1 ? twin() * kTerms : 0;
    const int terms = fragments_in(Depth) % Shares ? min(kTerms, fragments_in(Depth) - first) : kTerms;
    const auto factors = [&](int term) {
      const int k = first + term;
      return request_factors<RowFragments, kShare<Width>>(
          [&](int m) { return request(value, m, k); },
          [&](int j) { return weight.template request<Side::kRight>(column<Width>(j) - first_row<Width>(weight), k); });
    };
    constexpr bool kUnrolled = kIsTile<Value> || fragments_in(Depth) <= 4;
    const auto each_term = [&](auto add) { pipeline<Ahead, kUnrolled>(terms, factors, add); };
    if constexpr (kSame<As, float> && !kSame<As, Precision>) {
      static_assert(Depth <= kFragment);
      each_term([&](int, const auto& x) { x.template add_few_to<Depth>(y); });
    } else if constexpr (Apart && kCanSumApart<As> && RowFragments * kShare<Width> <= 2) {
      __syncwarp();  // or the compiler would keep a value that several layers read in more registers than there are
      SumsApart<As> sums[RowFragments][kShare<Width>] = {};
      each_term([&](int k, const auto& x) { x.add_to(sums, k); });
      repeat<RowFragments, kShare<Width>>([&](int m, int j) { y.at[m][j] += sums[m][j].total(); });
    } else {
      constexpr bool kShort = kIsShortSum<As, fragments_in(Depth)>;
      Part<float, Width> product = {};
      each_term([&](int, const auto& x) { x.template add_to<As, kShort>(kShort ? product : y); });
      if (kShort) y += product;
    }
  }

  // The same by a warpgroup, `Batch` fragments of terms at a time. weight_strips.cuh has the kinds of weight.
  template <int Width, int Depth, int Batch, class Value, class Weight>
  __device__ void multiply_add_together(Part<float, Width>& y, const Value& value, Weight&& weight) const {
    static_assert(Together && WarpRows % kWarpgroup == 0 && RowFragments == 1);
    constexpr int kRest = fragments_in(Depth) % Batch, kWhole = fragments_in(Depth) - kRest;
    const auto terms = [&](int first) { return array<Batch>([&](int i) { return request(value, 0, first + i); }); };
    auto pending = terms(0);
    const auto cast = [&](int i) { return left_planes<Precision>(pending[i].get()); };
#pragma unroll(kIsTile<Value> ? 16 : 1)
    for (int k = 0; k < kWhole; k += Batch) {
      auto left = array<Batch>(cast);
      pending = terms(k + Batch);
      weight.multiply_add(y, left, k, owner());
    }
    if constexpr (kRest > 0) {
      auto left = array<kRest>(cast);
      weight.multiply_add(y, left, kWhole, owner());
    }
  }

  // Gives each twin the sum of all their `y`. Two calls in a row need different buffers, here from byte `Offset` on.
  template <int Width, int Offset>
  __device__ static void add_twins(Part<float, Width>& y) {
    static_assert(RowFragments * kShare<Width> == 1);
    const Shared<float, Offset, Twins> parts;
    parts.store(warp(), twin(), y.at[0][0]);
    meet<Twins>(1 + warp());
    y.at[0][0] = parts.load(warp(), 0);
    repeat<Twins - 1>([&](int other) { y.at[0][0] += parts.load(warp(), 1 + other); });
  }

  // The warp's weights. Those of each owner of columns begin at that entry of `firsts`, and its ring after the others'.
  template <class T, int Depth, int Offset>
  __device__ static WeightStream<T, Depth> stream(const uint4* packed, const int* firsts) {
    const int first = firsts[owner()], ring = Offset + warp() * Depth * Packed<T>::kSize * sizeof(uint4);
    return {packed + first * Packed<T>::kSize, firsts[owner() + 1] - first, ring};
  }

  // A `layer_norm_pass`. Warps that share rows add up their sums in two buffers in turn, in shared memory from byte
  // `Offset` on.
  template <int Width, int Offset, class... T>
  __device__ Part<float, Width> normed(float eps, const Part<T, Width>&... values) const {
    int turn = 0;
    const auto total = [&](RowValues<RowFragments> sums) {
      if constexpr (kOwners > 1) {
        static_assert(!ConsumerWarps || Blocks > 1);
        constexpr int kBytes = RowFragments * kFragment * sizeof(float);  // of each warp
        const int first = Offset + (turn++ % 2 * WarpRows + warp() / WarpColumns) * kOwners * kBytes;
        const auto of = [&](int other, int m) -> float2& {
          return reinterpret_cast<float2*>(shared_memory() + first + other * kBytes)[m * 8 + lane() / 4];
        };
        if (twin() == 0) {
          if (lane_column() == 0) repeat<RowFragments>([&](int m) { of(owner(), m) = {sums[m][0], sums[m][1]}; });
          exchange.template send<kBytes>(first + owner() * kBytes);
        }
        sync();
        sums = {};
        repeat<RowFragments, kOwners>([&](int m, int other) {
          const float2 part = of(other, m);
          sums[m][0] += part.x;
          sums[m][1] += part.y;
        });
      }
      return sums;
    };
    const auto own = [](int j) { return owner() * kShare<Width> + j; };
    const auto fragments = [](const auto& value) { return [&value](int m, int j) { return value.at[m][j]; }; };
    const auto layout = fragment_rows<Width, RowFragments, kShare<Width>>(own, total);
    return make<Width>(layer_norm_pass(layout, eps, fragments(values)...));
  }

  template <int Width, class Matrix>
  __device__ auto fetch(const Matrix& matrix) const {
    return make<Width>([&](int m, int j) { return request(matrix, m, column<Width>(j)).get(); });
  }

  // Reads back what this warp has put in a slot. Another warp's fragment would need a barrier.
  template <int Width, class Slot>
  __device__ auto reload(const Slot& slot) const {
    using Loaded = decltype(slot.load(0, 0));
    return make<Width>(
        [&](int m, int j) { return has_column<Width>(j) ? request(slot, m, column<Width>(j)).get() : Loaded{}; });
  }

  // One of the ops in common/columns.cuh.
  template <int Width, class Op, class... Matrices>
  __device__ Part<float, Width> along_rows(const Op& op, const Matrices&... matrices) const {
    return make<Width>([&](int m, int j) {
      return op(column<Width>(j), rows_in_tile() - row(m) * kFragment,
                columns_of(matrices, first_fragment(matrices) + row(m))...);
    });
  }

  // Rounds a result to its type. Its padding becomes zero, since a product would turn an infinity there into NaN.
  template <class T, int Width>
  __device__ Part<T, Width> finish(const Part<float, Width>& x) const {
    return make<Width>([&](int m, int j) {
      return convert<T>(
          crop(x.at[m][j], kFragment, Width % kFragment ? Width - column<Width>(j) * kFragment : kFragment));
    });
  }

  template <class T, int Width, class From>
  __device__ static Part<T, Width> cast(const Part<From, Width>& x) {
    return make<Width>([&](int m, int j) { return convert<T>(x.at[m][j]); });
  }

  template <int Width, class Matrix, class T>
  __device__ void put(const Matrix& matrix, const Part<T, Width>& x) const {
    repeat<RowFragments, kShare<Width>>([&](int m, int j) {
      if (gives<Width>(j)) matrix.store(first_fragment(matrix) + row(m), column<Width>(j), x.at[m][j]);
    });
  }

  // Gives the rest of the cluster what this warp has put in shared memory.
  template <int Width, class Slot>
  __device__ void send(const Slot& slot) const {
    repeat<RowFragments, kShare<Width>>([&](int m, int j) {
      if (gives<Width>(j)) exchange.template send<Slot::kFragmentBytes>(slot.first_byte(row(m), column<Width>(j)));
    });
  }

  // Zeros the rows beyond the last in what this warp put in shared memory, so that they add nothing to a `WeightGrad`.
  template <int Width, class Slot>
  __device__ void clear_tail(const Slot& slot) const {
    if (i64(tile + 1) * kTileRows <= rows) return;
    const int left = rows - i64(tile) * kTileRows;
#pragma unroll 1
    for (int i = 0; i < RowFragments * kShare<Width>; ++i) {
      const int m = row(i % RowFragments), j = i / RowFragments;
      if (!has_column<Width>(j)) break;
      const auto x = convert<float>(slot.load(m, column<Width>(j)));
      __syncwarp();
      slot.store(m, column<Width>(j), crop(x, left - m * kFragment, kFragment));
    }
    __syncwarp();
  }

  // The same in registers. It costs every tile an instruction for each element, but needs no branch.
  template <int Width, class T>
  __device__ Part<float, Width> without_tail(const Part<T, Width>& x) const {
    const int left = rows_in_tile();
    return make<Width>(
        [&](int m, int j) { return crop(convert<float>(x.at[m][j]), left - row(m) * kFragment, kFragment); });
  }

  // The sum over the tiles' rows of left^T right, which is [Left, Right]; or of left alone, if `Right` is 0.
  // Both are in shared memory. The sum is cut into patches of M x N fragments, and a warp holds one at a time.
  // Where there are fewer patches than warps, the warps split the rows too, and each split is a copy of the sum.
  template <int Left, int Right, int M, int N>
  struct WeightGrad {
    static constexpr int kDown = ceil_div(Right ? fragments_in(Left) : 1, M);
    static constexpr int kAcross = ceil_div(fragments_in(Right ? Right : Left), N);
    static constexpr int kPatches = kDown * kAcross;
    static constexpr int kMostCopies = kPatches > kGradWarps ? 1 : kGradWarps / kPatches;
    static constexpr int kCopies = kMostCopies < kTileFragments ? kMostCopies : kTileFragments;

    Tile<float, M, N> sums = {};

    template <class... Values>
    __device__ void add(const Values&... values) {
      static_assert(kPatches <= kGradWarps);
      if (warp() < kPatches * kCopies) add_patch(warp() % kPatches, warp() / kPatches, values...);
    }

    // `partial` is the first of a stack of matrices, `stride` apart. A thread block fills `copies` of them, with zeros
    // where this sum has fewer than another that shares the stack.
    template <class Matrix>
    __device__ void store(const Matrix& partial, i64 stride, int copies) const {
      if (warp() >= kPatches * kCopies) return;
      for (int copy = warp() / kPatches; copy < copies; copy += kCopies) {
        const Matrix matrix = partial.shifted((i64(blockIdx.x) * copies + copy) * stride);
        each_fragment(warp() % kPatches, [&](int m, int n, const Fragment<float>& x) {
          matrix.store(m, n, copy < kCopies ? x : Fragment<float>{});
        });
      }
    }

   private:
    __device__ static int warp() { return block_warp() % kGradWarps; }

    template <class F>
    __device__ static void each_row_fragment(int copy, F f) {
#pragma unroll(ConsumerWarps && kIsSplit<Precision> ? 2 : 4)  // or the code outgrows the instruction cache
      for (int round = 0; round < ceil_div(kTileFragments, kCopies); ++round) {
        const int k = round * kCopies + copy;
        if (kTileFragments % kCopies == 0 || k < kTileFragments) f(k);
      }
    }

    template <class L, class R>
    __device__ void add_patch(int patch, int copy, const L& left, const R& right) {
      constexpr bool kShort = kIsShortSum<Precision, ceil_div(kTileFragments, kCopies)>;
      Tile<float, M, N> product = {};
      each_row_fragment(copy, [&](int k) {
        const auto a = [&](int m) { return left.transposed().load(within<Left, M>(patch / kAcross * M + m), k); };
        const auto b = [&](int n) {
          return right.transposed().template load<Side::kRight>(within<Right, N>(patch % kAcross * N + n), k);
        };
        ::multiply_add<Precision, kShort>(kShort ? product : sums, a, b);
      });
      if (kShort) sums += product;
    }

    template <class L>
    __device__ void add_patch(int patch, int copy, const L& left) {
      each_row_fragment(copy, [&](int k) {
        repeat<N>([&](int n) {
          const auto x = left.load(k, within<Left, N>(patch * N + n));
          repeat<4>([&](int i) { sums.at[0][n].at[0][i] += x(0, i) + x(1, i); });
        });
      });
    }

    template <class F>
    __device__ void each_fragment(int patch, F f) const {
      repeat<M, N>([&](int m, int n) {
        f(patch / kAcross * M + m, patch % kAcross * N + n, Right ? sums.at[m][n] : column_sums(sums.at[m][n]));
      });
    }
  };

 private:
  __device__ int rows_in_tile() const { return min(rows - i64(tile) * kTileRows, i64(kTileRows)); }
  __device__ static int block_warp() { return threadIdx.x / kWarpSize % kWarps; }

  // Its place in the grid, row by row. The warps of a warpgroup have the same columns.
  __device__ static int warp() {
    if constexpr (Together) return block_warp() % WarpRows * WarpColumns + block_warp() / WarpRows;
    return block_warp() % (WarpRows * WarpColumns);
  }

  __device__ static int twin() { return block_warp() / (WarpRows * WarpColumns) % Twins; }
  __device__ static int row(int m) { return warp() / WarpColumns * RowFragments + m; }
  __device__ static int owner() { return Cluster<Blocks>::rank() * WarpColumns + warp() % WarpColumns; }

  // Of this thread block.
  template <int Width>
  __device__ static int first_column() {
    return Cluster<Blocks>::rank() * WarpColumns * kShare<Width>;
  }

  // Global memory holds all of a weight, and shared memory what was staged.
  template <int Width, class Weight>
  __device__ static int first_row(const Weight&) {
    return 0;
  }

  template <int Width, class T, int Offset, int Columns, Side Use>
  __device__ static int first_row(const Shared<T, Offset, Columns, Use>&) {
    return first_column<Width>();
  }

  // A fragment's index, or the last one's where groups of `Group` fragments reach beyond the width.
  template <int Width, int Group>
  __device__ static int within(int n) {
    return fragments_in(Width) % Group == 0 || n < fragments_in(Width) ? n : fragments_in(Width) - 1;
  }

  template <int Width>
  __device__ static bool has_column(int j) {
    return fragments_in(Width) % kOwners == 0 || owner() * kShare<Width> + j < fragments_in(Width);
  }

  template <int Width>
  __device__ static bool gives(int j) {
    return has_column<Width>(j) && twin() == 0;
  }

  template <int Width>
  __device__ static int column(int j) {
    return within<Width, kOwners>(owner() * kShare<Width> + j);
  }

  template <int Width, class F>
  __device__ static auto make(F fragment) {
    return collect<RowFragments, kShare<Width>>(fragment, fragment(0, 0));
  }

  template <int M, int N, class F, class T>
  __device__ static Tile<T, M, N> collect(F fragment, const Fragment<T>& first) {
    Tile<T, M, N> x;
    repeat<M, N>([&](int m, int n) { x.at[m][n] = m + n ? fragment(m, n) : first; });
    return x;
  }

  // Global memory holds all rows, and shared memory those of the tile.
  template <class Matrix>
  __device__ int first_fragment(const Matrix&) const {
    return tile * kTileFragments;
  }

  template <class Matrix>
  __device__ int first_fragment(const Parked<Matrix>&) const {
    return blockIdx.x * kTileFragments;
  }

  template <class T, int Offset, int Columns, Side Use>
  __device__ int first_fragment(const Shared<T, Offset, Columns, Use>&) const {
    return 0;
  }

  template <int Offset, int Columns>
  __device__ int first_fragment(const SharedColumns<Offset, Columns>&) const {
    return 0;
  }

  template <class Matrix>
  __device__ auto request(const Matrix& matrix, int m, int n) const {
    return matrix.request(first_fragment(matrix) + row(m), n);
  }

  template <class T>
  struct AtHand {
    Fragment<T> fragment;
    __device__ Fragment<T> get() const { return fragment; }
  };

  template <class T, int N>
  __device__ AtHand<T> request(const Tile<T, RowFragments, N>& x, int m, int n) const {
    static_assert(kOwners == 1);
    return {x.at[m][n % N]};
  }
};
