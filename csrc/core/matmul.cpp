#include "core/matmul.h"

#include <algorithm>

#include "core/tile.h"

namespace gazeops::cpu {
namespace {

// A slice of b this many words deep stays in the first-level cache; summing slice by slice also loses less to rounding.
constexpr int64_t kMaxDepth = 128;

// A product whose b is at most a tile wide and kMaxDepth deep. Here a and b hold words of T, and k counts words.
struct Panel {
  int64_t m, k;
  Left a;
  Matrix b, c;
  Blend blend;
  Wanted* wanted;
};

template <typename T, int Rows, int Vectors>
GAZEOPS_INLINE void tile(int64_t first, const Panel& p) {
  const Left a = p.a.from(first, 0);
  const auto left = [=](int i, int64_t d) GAZEOPS_LAMBDA { return (WordVec)splat(*a.from(i, d).data); };
  const auto right = [b = p.b](int j, int64_t d) GAZEOPS_LAMBDA { return (WordVec)load(b[d] + j * kLanes); };
  Vec sums[Rows][Vectors] = {};
  const int64_t fetches = p.wanted ? std::min({p.k, p.wanted->end - p.wanted->next, p.wanted->most_per_tile}) : 0;
  if (fetches > 0) {
    const char** lines = std::exchange(p.wanted->next, p.wanted->next + fetches);
    add_products<T>(sums, 0, fetches, left, [=](int j, int64_t d) GAZEOPS_LAMBDA {
      if (j == 0) __builtin_prefetch(lines[d], 0, 2);
      return right(j, d);
    });
  } else if (!p.wanted) {  // then c may be far away in memory
    for (int i = 0; i < Rows; ++i) {
      for (int j = 0; j < Vectors * kLanes; j += 16) __builtin_prefetch(p.c[first + i] + j, 1);
    }
  }
  if (fetches < p.k) add_products<T>(sums, fetches, p.k, left, right);

  const Blend blend = p.blend;
  const Matrix c = p.c.from_row(first);
  const auto finish = [&](const auto& value) GAZEOPS_LAMBDA {
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const float scale = blend.row_scale ? blend.scale * blend.row_scale[first + i] : blend.scale;
      const float keep = blend.keep ? blend.keep[first + i] : 1.f;
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) store(c[i] + j * kLanes, value(sums[i][j], scale, c[i] + j * kLanes, keep));
    }
  };
  if (blend.scale == 1 && !blend.row_scale && !blend.keep) {  // on short sums, even a product with 1 shows
    if (blend.add) return finish([](Vec sum, float, float* old, float) { return sum + load(old); });
    return finish([](Vec sum, float, float*, float) { return sum; });
  }
  if (!blend.add) return finish([](Vec sum, float scale, float*, float) { return sum * scale; });
  finish([](Vec sum, float scale, float* old, float keep) { return sum * scale + load(old) * keep; });
}

// The rows from `first` on, in the tallest tiles that fit.
template <typename T, int Vectors, int Rows = tile_rows(Vectors)>
__attribute__((noinline)) void tiles(int64_t first, const Panel& p) {
  // A tile of one row waits for its own sums and takes as long as one of four, so 7 rows go as 4 + 3 and not 6 + 1.
  if constexpr (Rows == 6) {
    if ((p.m - first) % Rows == 1 && p.m - first > Rows) {
      for (; first + Rows + 1 < p.m; first += Rows) tile<T, Rows, Vectors>(first, p);
      tile<T, 4, Vectors>(first, p);
      return tile<T, 3, Vectors>(first + 4, p);
    }
  }
  for (; first + Rows <= p.m; first += Rows) tile<T, Rows, Vectors>(first, p);
  if constexpr (Rows > 1) {
    if (first < p.m) tiles<T, Vectors, (Vectors == 1 ? Rows - 1 : Rows > 4 ? 4 : Rows / 2)>(first, p);
  }
}

template <typename T, int Vectors = kTileVectors>
void multiply(int64_t vectors, const Panel& p) {
  if (vectors == Vectors) {
    tiles<T, Vectors>(0, p);
  } else if constexpr (Vectors > 1) {
    multiply<T, Vectors - 1>(vectors, p);
  }
}

#ifdef __AVX512F__
// Words that pair each even row of a matrix with the next, or with zeros if there is none.
void zip_rows(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  for (int64_t d = 0; d < rows; d += 2) {
    for_each_vector(columns, [=](int64_t j, auto n) {
      const auto row = [=](int half) { return d + half < rows ? load(from[d + half] + j, n) : Vec{}; };
      store(to[d / 2] + j, (Vec)zipped<BFloat16>(row));
    });
  }
}

// Words that pair each even column with the next.
void join_columns(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  for (int64_t d = 0; d < columns; d += 2 * kLanes) {
    const int64_t left = columns - d;
    for (int64_t i = 0; i < rows; ++i) {
      const auto part = [=](int half) {
        return left > half * kLanes ? load(from[i] + d + half * kLanes, left - half * kLanes) : Vec{};
      };
      store(to[i] + d / 2, (Vec)joined<BFloat16>(part));
    }
  }
}

// Packs a panel of floats into words of bfloat16, a band of a's rows at a time, and multiplies those.
void multiply_in_bfloat16(int64_t vectors, const Panel& p) {
  constexpr int64_t kBand = 48;  // a multiple of the lanes and of every tile's height
  alignas(64) float left[kBand * kMaxDepth], right[kMaxDepth * kTileVectors * kLanes];
  const int64_t depth = ceil_div(p.k, 2);
  const Matrix b = {right, vectors * kLanes}, by_row = {left, round_up(depth)}, by_column = {left, kBand};
  zip_rows(p.b, p.k, b.pitch, b);
  for (int64_t first = 0; first < p.m; first += kBand) {
    const int64_t rows = std::min(kBand, p.m - first);
    float* from = const_cast<float*>(p.a.from(first, 0).data);
    const bool dense_rows = p.a.column_step == 1;
    dense_rows ? join_columns({from, p.a.row_step}, rows, p.k, by_row)
               : zip_rows({from, p.a.column_step}, p.k, rows, by_column);
    Blend blend = p.blend;
    if (blend.row_scale) blend.row_scale += first;
    if (blend.keep) blend.keep += first;
    multiply<BFloat16>(vectors, {rows, depth, dense_rows ? by_row : transposed(by_column), b, p.c.from_row(first),
                                 blend, p.wanted});
  }
}
#endif

void matmul_in_float64(int64_t m, int64_t n, int64_t k, Left a, Matrix b, Matrix c, const Blend& blend) {
  using Doubles = double __attribute__((vector_size(sizeof(Vec))));
  typedef float Floats __attribute__((vector_size(sizeof(Vec) / 2), aligned(4)));
  constexpr int kRows = 4, kHalf = kLanes / 2;
  for (int64_t first = 0; first < m; first += kRows) {
    const int rows = std::min<int64_t>(kRows, m - first);
    for (int64_t column = 0; column < n; column += kLanes) {
      Doubles sums[kRows][2] = {};
      for (int64_t d = 0; d < k; ++d) {
        const Floats* right = reinterpret_cast<const Floats*>(b[d] + column);
#pragma GCC unroll 8
        for (int i = 0; i < 2 * kRows; ++i) {  // a short tile repeats its last row
          const double left = *a.from(first + std::min(i / 2, rows - 1), d).data;
          sums[i / 2][i % 2] += left * __builtin_convertvector(right[i % 2], Doubles);
        }
      }
      for (int i = 0; i < 2 * rows; ++i) {
        Floats& out = *reinterpret_cast<Floats*>(c[first + i / 2] + column + i % 2 * kHalf);
        out = __builtin_convertvector(sums[i / 2][i % 2] * double{blend.scale}, Floats) + (blend.add ? out : Floats{});
      }
    }
  }
}

}  // namespace

void matmul(int64_t m, int64_t n, int64_t k, Left a, Matrix b, Matrix c, const Blend& blend, Precision precision,
            Wanted* wanted) {
  if (precision == Precision::kFloat64) return matmul_in_float64(m, n, k, a, b, c, blend);
  auto* run = multiply<float>;
  int64_t deepest = kMaxDepth;
#ifdef __AVX512F__
  if (precision == Precision::kBFloat16 && has_bfloat16()) run = multiply_in_bfloat16, deepest *= 2;
#endif
  const int64_t depth = k <= deepest ? k : ceil_div(k, ceil_div(k, deepest));
  for (int64_t column = 0; column < n;) {
    const int64_t left = ceil_div(n - column, kLanes);
    // 5 become 3 + 2, not 4 + 1.
    const int64_t vectors = left <= kTileVectors ? left : kTileVectors - (left == kTileVectors + 1 && left > 3);
    Blend step = blend;
    for (int64_t first = 0; first < k; first += depth) {
      run(vectors, {m, std::min(depth, k - first), a.from(0, first), {b[first] + column, b.pitch},
                    {c.data + column, c.pitch}, step, wanted});
      step.add = true;
      step.keep = nullptr;
    }
    column += vectors * kLanes;
  }
}

}  // namespace gazeops::cpu
