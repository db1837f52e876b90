// Matrix products of any size, on all threads. They serve the strip layers, whose products have few rows and are
// over before torch's convolutions have rearranged the weights.
#pragma once

#include "checks.h"
#include "cpu/matmul.h"

namespace gazeops::cpu {

// Fresh memory for a matrix. Its rows are an odd number of cache lines apart, to spread them over the cache's sets.
struct Buffer : Matrix {
  Tensor memory;

  Buffer(const Tensor& like, int64_t rows, int64_t columns)
      : memory(torch::stable::new_empty(like, {rows * (columns | 16)}, ScalarType::Float)) {
    data = static_cast<float*>(memory.data_ptr());
    pitch = columns | 16;
  }
};

inline void add(const float* __restrict from, int64_t count, float* __restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] += from[i];
}

// c [m, n] from a [m, k] and b [k, n], where n is a whole number of vectors and b is dense along one of its axes.
void large_matmul(int64_t m, int64_t n, int64_t k, Left a, Left b, Matrix c);

}  // namespace gazeops::cpu
