// Small matrix products on operands that are already in cache.
#pragma once

#include <cstdint>

namespace gazeops::cpu {

// A float matrix whose rows are padded to whole vectors.
struct Matrix {
  float* data;
  int64_t pitch;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Matrix from_row(int64_t row) const { return {(*this)[row], pitch}; }
};

// The left operand is read one number at a time, so transposing it is free. One of its steps is 1.
struct Left {
  const float* data;
  int64_t row_step, column_step;

  Left(Matrix m) : data(m.data), row_step(m.pitch), column_step(1) {}
  Left(const float* data, int64_t row_step, int64_t column_step)
      : data(data), row_step(row_step), column_step(column_step) {}
  Left from(int64_t row, int64_t column) const {
    return {data + row * row_step + column * column_step, row_step, column_step};
  }
};

inline Left transposed(Matrix m) { return {m.data, 1, m.pitch}; }

// Cache lines that will be needed soon. A product fetches one with each step of its sums, so that memory and
// arithmetic work at the same time.
struct Wanted {
  const char **next, **end;
  int64_t most_per_tile = INT64_MAX;  // spreads them out: memory cannot deliver a line with every step for long
};

// Row i of the result is (a b)[i] * scale * row_scale[i] + c[i] * keep[i]. Null arrays count as ones, and c is
// read only if `add` is set.
struct Blend {
  float scale = 1;
  bool add = false;
  const float* row_scale = nullptr;
  const float* keep = nullptr;
};

enum class Precision {
  kBFloat16,  // a and b may be rounded to bfloat16, where the CPU multiplies that faster
  kFloat32,
  kFloat64,  // rounded once, in several times as long; takes no row_scale or keep
};

// c [m, n] from a [m, k] and b [k, n].
void matmul(int64_t m, int64_t n, int64_t k, Left a, Matrix b, Matrix c, const Blend& blend = {},
            Precision precision = Precision::kFloat32, Wanted* wanted = nullptr);

}  // namespace gazeops::cpu
