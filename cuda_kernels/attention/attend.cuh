// softmax(score(q k^T)) v and its derivative for a few short sequences, in the registers of one warp.
//
// The sequences' tokens fill the rows of Q fragments of queries and K fragments of keys, one sequence after another. So
// their scores are the squares on the diagonal of one product, and the rest of it is set to zero.
#pragma once

#include "attention/ptx.cuh"
#include "common/memory.cuh"
#include "common/noise.cuh"

// What a row of -inf gives, NaN or zeros, and whether the row's maximum is subtracted.
enum class Softmax { kPlain, kSafe, kUnshifted };

template <class T>
__device__ __forceinline__ Fragment<T> transposed(const Fragment<T>& x) {
  Fragment<T> y;
  repeat<2, 2>([&](int h, int j) { y.words[j][h] = transpose_words(x.words[h][j]); });
  return y;
}

// A lane has two squares of 2 x 2. Lanes of odd rows trade theirs in the other order, so that none is asked twice.
__device__ __forceinline__ Fragment<float> transposed(const Fragment<float>& x) {
  const bool odd = lane() / 4 % 2;
  float squares[2][2][2];
  repeat<2>([&](int round) {
    const bool second = odd != bool(round);
    const int source = lane() % 4 * 8 + second * 4 + lane() / 8;
    repeat<2, 2>([&](int h, int i) {
      squares[round][i][h] = __shfl_sync(kAllLanes, second ? x(h, i + 2) : x(h, i), source);
    });
  });
  return Fragment<float>::from(
      [&](int h, int i) { return odd ? squares[1 - i / 2][h][i % 2] : squares[i / 2][h][i % 2]; });
}

// The weights' random numbers have this many rows for each square.
constexpr int kSquareRows = 2 * kFragment;

// q, k and v are functions from (m, d) to a fragment of rows m and columns d, and sinks take (m, d, fragment).
// `Size` and `ValueSize` count fragments.
//
// `inputs(m, h, query, key, product)` gives the arguments of the score's function, for the lane's row h of fragment m.
template <class Precision, int Q, int K, int Size, int ValueSize, Softmax Kind>
struct Attend {
  using Square = Tile<float, Q, K>;

  int queries, keys, count;  // of each sequence, and the number of those
  float dropout;             // of the weights. It must be a constant, so that none costs nothing.
  Noise rng;                 // a number for each element of the square

  // A bit for each of the lane's weights, which is set if dropout keeps it.
  __device__ unsigned draw() const {
    unsigned kept = 0;
    if (dropout == 0.0f) return kept;
    repeat<Q, K>([&](int m, int n) {
      const Fragment<float> numbers = rng.fragment(m * kFragment, n);
      repeat<2, 4>([&](int h, int i) { kept |= unsigned(numbers(h, i) >= dropout) << bit(m, n, h, i); });
    });
    return kept;
  }

  __device__ Square dropped(Square x, unsigned kept) const {
    if (dropout == 0.0f) return x;
    each_pair([&](int m, int n, int h, int i, int, int, bool) {
      x.at[m][n].at[h][i] *= kept >> bit(m, n, h, i) & 1 ? 1.0f / (1.0f - dropout) : 0.0f;
    });
    return x;
  }

  template <int Depth, class A, class B>
  __device__ static Square dot(A a, B b) {
    Square sums = {};
    repeat<Depth>([&](int d) {
      multiply_add<Precision>(sums, [&](int m) { return a(m, d); }, [&](int n) { return b(n, d); });
    });
    return sums;
  }

  // Calls f(m, n, h, i, query, key, whether they are of one sequence). If not, they are still valid indices.
  template <class F>
  __device__ void each_pair(F f) const {
    repeat<Q, 2>([&](int m, int h) {
      const unsigned row = m * kFragment + lane_row() + h, sequence = row / unsigned(queries);
      repeat<K, 4>([&](int n, int i) {
        const unsigned key = n * kFragment + lane_column() + i - sequence * keys;
        const bool paired = key < unsigned(keys) && sequence < unsigned(count);
        f(m, n, h, i, int(row - sequence * queries), paired ? int(key) : 0, paired);
      });
    });
  }

  template <class Function, class Inputs>
  __device__ Square weights(const Square& products, Function function, Inputs inputs) const {
    const float lowest = __uint_as_float(0xff800000u);
    Square x;
    each_pair([&](int m, int n, int h, int i, int query, int key, bool paired) {
      const float score = function(inputs(m, h, query, key, products.at[m][n](h, i)))[0];
      x.at[m][n].at[h][i] = paired ? score : lowest;
    });
    repeat<Q, 2>([&](int m, int h) {
      float largest = lowest, sum = 0.0f;
      repeat<K, 4>([&](int n, int i) { largest = fmaxf(largest, x.at[m][n](h, i)); });
      repeat<2>([&](int step) { largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 1 << step)); });
      if (Kind == Softmax::kUnshifted || (Kind == Softmax::kSafe && largest == lowest)) largest = 0.0f;
      repeat<K, 4>([&](int n, int i) { sum += x.at[m][n].at[h][i] = expf(x.at[m][n](h, i) - largest); });
      sum = group_sum<4>(sum);
      const float scale = Kind == Softmax::kSafe && sum == 0.0f ? 0.0f : reciprocal(sum);
      repeat<K, 4>([&](int n, int i) {
        float& weight = x.at[m][n].at[h][i];
        weight = Kind == Softmax::kUnshifted ? weight / sum : weight * scale;  // a tiny sum has no reciprocal
      });
    });
    each_pair([&](int m, int n, int h, int i, int, int, bool paired) {
      if (!paired) x.at[m][n].at[h][i] = 0.0f;
    });
    return x;
  }

  // Gives the weights, after their dropout.
  template <class Query, class Key, class Value, class Function, class Inputs, class Sink>
  __device__ Square forward(Query q, Key k, Value v, Function function, Inputs inputs, Sink output) const {
    const Square p = dropped(weights(dot<Size>(q, k), function, inputs), draw());
    mix<ValueSize>(p, queries, keys, v, output);
    return p;
  }

  // `derivative` is the vjp of `function`, and `operand_grads(m, h, query, key, results)` gets what it gives.
  // `grad_weights` comes from other users of the weights.
  template <class Query, class Key, class Value, class Grad, class Function, class Derivative, class Inputs,
            class OperandGrads, class QuerySink, class KeySink, class ValueSink>
  __device__ void backward(Query q, Key k, Value v, Grad grad, const Square& grad_weights, Function function,
                           Derivative derivative, Inputs inputs, OperandGrads operand_grads, QuerySink grad_q,
                           KeySink grad_k, ValueSink grad_v) const {
    const Square products = dot<Size>(q, k);
    Square x = dot<ValueSize>(grad, v);
    x += grad_weights;
    const unsigned kept = draw();
    x = dropped(x, kept);
    const Square p = weights(products, function, inputs);

    float means[Q][2] = {};
    each_pair([&](int m, int n, int h, int i, int, int, bool paired) {
      if (paired) means[m][h] = fmaf(p.at[m][n](h, i), x.at[m][n](h, i), means[m][h]);
    });
    repeat<Q, 2>([&](int m, int h) { means[m][h] = group_sum<4>(means[m][h]); });
    each_pair([&](int m, int n, int h, int i, int query, int key, bool paired) {
      const float grad_score = p.at[m][n](h, i) * (x.at[m][n](h, i) - means[m][h]);
      const auto results = derivative(appended(inputs(m, h, query, key, products.at[m][n](h, i)), grad_score));
      x.at[m][n].at[h][i] = paired ? results[0] : 0.0f;
      if (paired) operand_grads(m, h, query, key, results);
    });

    mix<ValueSize>(flipped(dropped(p, kept)), keys, queries, grad, grad_v);
    mix<Size>(x, queries, keys, k, grad_q);
    mix<Size>(flipped(x), keys, queries, q, grad_k);
  }

 private:
  __device__ static int bit(int m, int n, int h, int i) { return ((m * K + n) * 2 + h) * 4 + i; }

  template <int N>
  __device__ static Floats<N + 1> appended(const Floats<N>& x, float last) {
    Floats<N + 1> longer;
    repeat<N>([&](int i) { longer[i] = x[i]; });
    longer[N] = last;
    return longer;
  }

  __device__ static Tile<float, K, Q> flipped(const Square& x) {
    Tile<float, K, Q> y;
    repeat<Q, K>([&](int m, int n) { y.at[n][m] = transposed(x.at[m][n]); });
    return y;
  }

  template <class T>
  __device__ static auto turned(const Fragment<T>& x) {
    if constexpr (sizeof(Precision) == 2) {
      return transposed(convert<Precision>(x));
    } else {
      return transposed(convert<float>(x));
    }
  }

  // Zeros all of fragment m but the `each` rows of one sequence.
  template <class T>
  __device__ static Fragment<float> only(const Fragment<T>& x, int m, int sequence, int each) {
    return Fragment<float>::from([&](int h, int i) {
      return unsigned(m * kFragment + lane_row() + h - sequence * each) < unsigned(each) ? x(h, i) : 0.0f;
    });
  }

  // sink(a x), where `a` has a square of `rows` x `terms` for each sequence, and zeros elsewhere.
  template <int Fragments, int M, int N, class X, class Sink>
  __device__ void mix(const Tile<float, M, N>& a, int rows, int terms, X x, Sink sink) const {
    const auto left = array<M * N>([&](int i) { return convert<Precision>(a.at[i / N][i % N]); });
    const auto times = [&](auto column) {
      Tile<float, M, 1> y = {};
      repeat<N>([&](int n) {
        multiply_add<Precision>(y, [&](int m) { return left[m * N + n]; },
                                [&](int) { return turned(column(n)); });
      });
      return y;
    };

    // The compiler moves no load past a store, so a batch of them is issued first.
    constexpr int kBatches = ceil_div(Fragments * N * sizeof(x(0, 0)), 256), kBatch = ceil_div(Fragments, kBatches);
    float probe = 0.0f;
    repeat<kBatches>([&](int batch) {
      const auto loaded =
          array<kBatch * N>([&](int i) { return x(i % N, min(batch * kBatch + i / N, Fragments - 1)); });
      repeat<kBatch>([&](int i) {
        if (batch * kBatch + i >= Fragments) return;
        const auto y = times([&](int n) { return loaded[i * N + n]; });
        repeat<M>([&](int m) { sink(m, batch * kBatch + i, y.at[m][0]); });
        repeat<M, 8>([&](int m, int e) { probe += y.at[m][0](e / 4, e % 4); });
      });
    });
    if (!__any_sync(kAllLanes, isnan(probe))) return;

    // Zero times one sequence's infinity or NaN has spoilt that column for all the others. So take each by itself.
#pragma unroll 1
    for (int d = 0; d < Fragments; ++d) {
      Tile<float, M, 1> y = {};
#pragma unroll 1
      for (int sequence = 0; sequence < count; ++sequence) {
        const auto own = times([&](int n) { return only(x(n, d), n, sequence, terms); });
        repeat<M>([&](int m) { y.at[m][0] += only(own.at[m][0], m, sequence, rows); });
      }
      repeat<M>([&](int m) { sink(m, d, y.at[m][0]); });
    }
  }
};
