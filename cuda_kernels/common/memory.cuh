// Matrices in global and in shared memory, read and written by fragments. Indices count fragments.
#pragma once

#include "common/mma.cuh"

constexpr i64 kDynamic = -1;

// A size or stride that is either part of the type or given when the kernel is launched.
template <i64 N>
struct Extent {
  i64 given;

  __device__ auto operator*() const {
    if constexpr (N == kDynamic) {
      return given;
    } else if constexpr (N < 1 << 15) {  // so that the product of two fits as well
      return int(N);
    } else {
      return N;
    }
  }
};

// The registers that `Pack` neighbours of type T are moved in.
template <class T, int Pack>
struct Moved {
  using Word = unsigned;
};

template <class T>
struct Moved<T, 1> {
  using Word = unsigned short;
};

template <int Pack>
struct Moved<float, Pack> {
  using Word = float;
};

template <>
struct Moved<float, 1> {
  using Word = float;
};

// A matrix in global memory, as a kernel argument. Unlike a `Strided`, it has sizes, and they and its strides may be
// compiled in. Outside it, loads give zeros and stores do nothing, except that a row stride of zero repeats the row.
//
// `Pack` neighbours move together: up to 4 in a row if the column stride is 1, or else up to 2 in a column. Their
// addresses must be aligned to that, and the size along that axis must be a multiple of it.
template <class T, i64 Rows, i64 Columns, i64 RowStride, i64 ColumnStride, int Pack>
struct Global {
  using Word = typename Moved<T, Pack>::Word;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T), kAcross = ColumnStride == 1;
  static constexpr bool kRepeatsRow = RowStride == 0;
  using Packed = Packet<Word, Pack / kPerWord>;

  T* data;
  Extent<Rows> rows;
  Extent<Columns> columns;
  Extent<RowStride> row_stride;
  Extent<ColumnStride> column_stride;

  // A fragment on its way, in the order of memory. Nothing waits for it until `get`.
  struct Request {
    Word words[8 / kPerWord];

    __device__ Fragment<T> get() const {
      if constexpr (kSame<T, float>) {
        return Fragment<float>::from([&](int h, int i) { return words[place(h, i)]; });
      } else {
        Fragment<T> fragment;
        repeat<2, 2>([&](int h, int j) {
          const int first = place(h, j), second = place(h, j + 2);
          fragment.words[h][j] = halves(words[first / kPerWord], words[second / kPerWord], first % kPerWord);
        });
        return fragment;
      }
    }
  };

  template <Side = Side::kLeft>
  __device__ Request request(int m, int n) const {
    Request x;
    each_packet(m, n, [&](T* address, bool inside, int h, int i) {
      const Packed packet = inside ? *reinterpret_cast<const Packed*>(address) : Packed{};
      repeat<Pack / kPerWord>([&](int w) { x.words[place(h, i) / kPerWord + w] = packet.at[w]; });
    });
    return x;
  }

  __device__ Fragment<T> load(int m, int n) const { return request(m, n).get(); }

  // The lane's two rows, in any column of the matrix.
  __device__ Floats<2> pair(int m, int column) const {
    Floats<2> x;
    repeat<2>([&](int h) {
      const i64 row = i64(m) * kFragment + lane_row() + h;
      x[h] = kRepeatsRow || row < *rows ? float(data[row * *row_stride + i64(column) * *column_stride]) : 0.0f;
    });
    return x;
  }

  template <class From>
  __device__ void store(int m, int n, const Fragment<From>& given) const {
    static_assert(!kRepeatsRow);
    const Fragment<T> fragment = convert<T>(given);
    each_packet(m, n, [&](T* address, bool inside, int h, int i) {
      Packed packet;
      repeat<Pack / kPerWord>([&](int w) {
        if constexpr (kSame<T, float>) {
          packet.at[w] = kAcross ? fragment(h, i + w) : fragment(h + w, i);
        } else if constexpr (Pack == 1) {
          packet.at[w] = fragment.bits(h, i);
        } else if constexpr (kAcross) {
          packet.at[w] = halves(fragment.words[h][0], fragment.words[h][1], i / 2 + w);
        } else {
          packet.at[w] = halves(fragment.words[0][i % 2], fragment.words[1][i % 2], i / 2);
        }
      });
      if (inside) *reinterpret_cast<Packed*>(address) = packet;
    });
  }

  // The matrix of the same kind that starts `elements` further on.
  __device__ Global shifted(i64 elements) const { return {data + elements, rows, columns, row_stride, column_stride}; }

 private:
  static constexpr int kHeight = kAcross ? 1 : Pack, kWidth = kAcross ? Pack : 1;

  // Where element (h, i) is among the lane's packets.
  __device__ static int place(int h, int i) { return kHeight == 2 ? 2 * i + h : 4 * h + i; }

  // The lower halves of two words, or the upper ones.
  __device__ static unsigned halves(unsigned first, unsigned second, bool upper) {
    return __byte_perm(first, second, upper ? 0x7632 : 0x5410);
  }

  // Calls f(address, whether it is in the matrix, h, i) for each of the lane's packets. (h, i) is its first element.
  template <class F>
  __device__ void each_packet(int m, int n, F f) const {
    const auto row = decltype(*rows)(m) * kFragment + lane_row();
    const auto column = decltype(*columns)(n) * kFragment + lane_column();
    T* const first = data + i64(row) * *row_stride + i64(column) * *column_stride;
    repeat<2 / kHeight, 4 / kWidth>([&](int down, int across) {
      const int h = down * kHeight, i = across * kWidth;
      const bool inside = (kRepeatsRow || row + h < *rows) && column + i < *columns;
      f(first + h * *row_stride + i * *column_stride, inside, h, i);
    });
  }
};

// A matrix of integers in global memory, which are read as the nearest floats. Outside it, loads give zeros.
template <int Columns>
struct Integers {
  const i64* data;
  i64 rows, row_stride, column_stride;

  struct Request {
    i64 at[2][4];
    __device__ Fragment<float> get() const {
      return Fragment<float>::from([&](int h, int i) { return float(at[h][i]); });
    }
  };

  __device__ Request request(int m, int n) const {
    Request x = {};
    repeat<2, (Columns < 4 ? Columns : 4)>([&](int h, int i) {
      const i64 row = i64(m) * kFragment + lane_row() + h, column = n * kFragment + lane_column() + i;
      if (row < rows && column < Columns) x.at[h][i] = data[row * row_stride + column * column_stride];
    });
    return x;
  }

  __device__ Integers shifted(i64 elements) const { return {data + elements, rows, row_stride, column_stride}; }
};

// Whole fragments in shared memory, `Columns` of them to a row, from byte `Offset` on. They can be read as they are or
// transposed, both without bank conflicts. With `Transposed`, `load` sees the transpose of what `store` wrote.
//
// Floats arrive in the order that the tensor cores want for the side `Use`, and when transposed for the other side.
template <class T, int Offset, int Columns, Side Use = Side::kLeft, bool Transposed = false>
struct Shared {
  static constexpr int kFragmentBytes = kFragment * kFragment * sizeof(T);

  __device__ static int first_byte(int m, int n) { return Offset + (m * Columns + n) * kFragmentBytes; }

  __device__ Shared<T, Offset, Columns, Use, !Transposed> transposed() const { return {}; }

  // As for `Global`, except that shared memory is near enough to be read only when it is needed.
  template <Side side>
  struct Request {
    int m, n;
    __device__ Fragment<T> get() const { return Shared().template load<side>(m, n); }

    // Of a fragment of floats, the 2 x 2 elements from an even row and column on.
    __device__ Floats<4> four(int row, int column) const {
      static_assert(kSame<T, float>);
      const Square x = read_square(Transposed ? start(n, m) : start(m, n), row / 2, column / 2);
      return {{element(x, 0, 0), element(x, 0, 1), element(x, 1, 0), element(x, 1, 1)}};
    }
  };

  template <Side side = Side::kLeft>
  __device__ Request<side> request(int m, int n) const {
    return {m, n};
  }

  template <Side side = Side::kLeft>
  __device__ Fragment<T> load(int m, int n) const {
    const unsigned* const words = Transposed ? start(n, m) : start(m, n);
    if constexpr (kSame<T, Split<float>>) {
      return Fragment<T>::of(read_floats(words), read_floats(words + kFragment * kFragment));
    } else if constexpr (kIsSplit<T>) {
      return Fragment<T>::of(read_floats(words), read_halves<__nv_bfloat16, side>(words + kFragment * kFragment));
    } else if constexpr (kSame<T, Tf32>) {
      return {read_floats(words)};
    } else if constexpr (kSame<T, float>) {
      return read_floats(words);
    } else {
      return read_halves<T, side>(words);
    }
  }

  template <class From>
  __device__ void store(int m, int n, const Fragment<From>& given) const {
    static_assert(!Transposed);
    const Fragment<T> fragment = convert<T>(given);
    unsigned* const words = start(m, n);
    if constexpr (kIsSplit<T>) {
      write(words, fragment.high);
      write(words + kFragment * kFragment, fragment.low);
    } else if constexpr (kSame<T, Tf32>) {
      write(words, fragment.scaled);
    } else {
      write(words, fragment);
    }
  }

  // One element of floats or 16-bit values. These indices count elements.
  __device__ static T& at(unsigned row, unsigned column) {
    static_assert(!Transposed && (kSame<T, float> || sizeof(T) == 2));
    T* const first = reinterpret_cast<T*>(start(row / kFragment, column / kFragment));
    const int r = row % kFragment, c = column % kFragment;
    if constexpr (kSame<T, float>) {
      return first[4 * square(r / 2, c / 2) + corner(r % 2, c % 2)];
    } else {
      return first[2 * ((r % 2 * 2 + c % 2) * kWarpSize + r / 2 * 4 + c / 4) + c % 4 / 2];
    }
  }

 private:
  __device__ static unsigned* start(int m, int n) {
    return reinterpret_cast<unsigned*>(shared_memory() + first_byte(m, n));
  }

  // Floats lie in squares of 2 x 2. A lane has two of them, whether it reads the fragment as it is or transposed.
  using Square = Packet<float, 4>;

  __device__ static int square(int row, int column) { return row * 8 + (column ^ row); }
  __device__ static int corner(int row, int column) { return Use == Side::kLeft ? 2 * column + row : 2 * row + column; }

  __device__ static Square read_square(const unsigned* words, int row, int column) {
    return reinterpret_cast<const Square*>(words)[Transposed ? square(column, row) : square(row, column)];
  }

  __device__ static float element(const Square& x, int h, int i) {
    return x.at[Transposed ? corner(i, h) : corner(h, i)];
  }

  __device__ static Fragment<float> read_floats(const unsigned* words) {
    const auto squares = array<2>([&](int j) { return read_square(words, lane_row() / 2, lane_column() / 2 + j); });
    return Fragment<float>::from([&](int h, int i) { return element(squares[i / 2], h, i % 2); });
  }

  // Word (h, j) of all lanes is an 8 x 8 matrix, and its transpose is word (j, h) of the transposed fragment.
  template <class Half, Side side>
  __device__ static Fragment<Half> read_halves(const unsigned* words) {
    Fragment<Half> fragment;
    auto& x = fragment.words;
    const int matrix = lane() / 8, swapped = matrix / 2 + matrix % 2 * 2;
    const unsigned* const row = words + ((side == Side::kLeft) == Transposed ? matrix : swapped) * 32 + lane() % 8 * 4;
    if constexpr (side == Side::kLeft) {
      load_matrices<Transposed>(x[0][0], x[1][0], x[0][1], x[1][1], row);
    } else {
      load_matrices<Transposed>(x[0][0], x[0][1], x[1][0], x[1][1], row);
    }
    return fragment;
  }

  __device__ static void write(unsigned* words, const Fragment<float>& fragment) {
    repeat<2>([&](int j) {
      // Adding +0 makes a copy. Without one, a fragment that is also a left factor is reordered at each use.
      constexpr float kZero = Use == Side::kLeft ? -0.0f : 0.0f;
      Square x;
      repeat<2, 2>([&](int h, int i) { x.at[corner(h, i)] = fragment(h, 2 * j + i) + kZero; });
      reinterpret_cast<Square*>(words)[square(lane_row() / 2, lane_column() / 2 + j)] = x;
    });
  }

  template <class Half>
  __device__ static void write(unsigned* words, const Fragment<Half>& fragment) {
    repeat<2, 2>([&](int h, int j) { words[(2 * h + j) * kWarpSize + lane()] = fragment.words[h][j]; });
  }
};

// Like a `Shared` of floats, for a value that is read by columns. Each of those lies in one piece, so that a column's
// place costs a single instruction. The padding after it keeps the lanes on different banks.
template <int Offset, int Columns, bool Transposed = false>
struct SharedColumns {
  static constexpr int kPitch = kFragment + 2, kFragmentBytes = kFragment * kPitch * sizeof(float);

  __device__ static int first_byte(int m, int n) { return Offset + (m * Columns + n) * kFragmentBytes; }

  __device__ SharedColumns<Offset, Columns, !Transposed> transposed() const { return {}; }

  struct Request {
    int m, n;
    __device__ Fragment<float> get() const { return SharedColumns().load(m, n); }
  };

  __device__ Request request(int m, int n) const { return {m, n}; }

  template <Side = Side::kLeft>
  __device__ Fragment<float> load(int m, int n) const {
    if constexpr (Transposed) {
      return Fragment<float>::from(
          [&](int h, int i) { return two_rows(n, m * kFragment + lane_row() + h, lane_column() + i / 2 * 2).at[i % 2]; });
    } else {
      return Fragment<float>::from([&](int h, int i) { return pair(m, n * kFragment + lane_column() + i)[h]; });
    }
  }

  // As for `Global`.
  __device__ Floats<2> pair(int m, int column) const {
    static_assert(!Transposed);
    const Packet<float, 2> x = two_rows(m, column, lane_row());
    return {{x.at[0], x.at[1]}};
  }

  __device__ void store(int m, int n, const Fragment<float>& x) const {
    static_assert(!Transposed);
    repeat<4>([&](int i) { two_rows(m, n * kFragment + lane_column() + i, lane_row()) = {{x(0, i), x(1, i)}}; });
  }

 private:
  __device__ static Packet<float, 2>& two_rows(int m, int column, int row) {
    float* const floats = reinterpret_cast<float*>(shared_memory() + Offset);
    return *reinterpret_cast<Packet<float, 2>*>(floats + (m * Columns * kFragment + column) * kPitch + row);
  }
};

// Calls use(k, request(k)) for each k below `count`, with `Ahead` requests in flight. Those for a k beyond `count` are
// made too, and never used. Left to itself, the compiler would move each load down to its use, and wait for it there.
template <int Ahead, bool Unrolled = false, class Request, class Use>
__device__ __forceinline__ void pipeline(int count, Request request, Use use) {
  auto pending = array<Ahead>(request);
#pragma unroll(Unrolled ? 64 : 1)
  for (int first = 0; first < count; first += Ahead) {
    repeat<Ahead>([&](int i) {
      if (i == 0 || first + i < count) {
        use(first + i, pending[i]);
        pending[i] = request(first + i + Ahead);
      }
    });
  }
}

// The requests for one fragment along a product's sum.
template <class Left, class Right>
struct Factors {
  Left left;
  Right right;

  template <class Precision, bool Short = false, int M, int N>
  __device__ void add_to(Tile<float, M, N>& sums) const {
    if constexpr (kSame<Precision, float>) {
      multiply_add_plainly(sums, array<M>([&](int m) { return convert<float>(left[m].get()); }),
                           [&](int n, int row, int column) { return right[n].four(row, column); });
    } else {
      multiply_add<Precision, Short>(sums, [&](int m) { return left[m].get(); }, [&](int n) { return right[n].get(); });
    }
  }

  template <class Precision, int M, int N>
  __device__ void add_to(SumsApart<Precision> (&sums)[M][N], int k) const {
    const auto a = array<M>([&](int m) { return convert<Precision>(left[m].get()); });
    repeat<N>([&](int n) {
      const auto b = convert<Precision>(right[n].get());
      repeat<M>([&](int m) { sums[m][n].add(k, a[m], b); });
    });
  }

  template <int Terms, int M, int N>
  __device__ void add_few_to(Tile<float, M, N>& sums) const {
    multiply_add_few<Terms>(sums, array<M>([&](int m) { return convert<float>(left[m].get()); }),
                            array<N>([&](int n) { return convert<float>(right[n].get()); }));
  }
};

template <int M, int N, class A, class B>
__device__ __forceinline__ auto request_factors(A a, B b) {
  return Factors<decltype(array<M>(a)), decltype(array<N>(b))>{array<M>(a), array<N>(b)};
}
