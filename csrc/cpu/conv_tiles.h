// The register tile under every convolution. Its operands are 32-bit words: a float, or two bfloat16 that are
// neighbours in the sum. The right operand comes in panels, [depth in words][kPanel].
#pragma once

#include "cpu/conv.h"

namespace gazeops::cpu::conv {

typedef uint32_t Word __attribute__((may_alias));
typedef uint32_t LooseWords __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

template <typename T>
constexpr int kPerWord = 4 / sizeof(T);

// 24 of AVX-512's 32 registers hold sums, or 12 of the 16 that the others have.
constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kPanel = kVectors * kLanes;
// Added to the distance between buffers that are walked together, so that they fall into different cache sets.
constexpr int64_t kSkew = 16;

GAZEOPS_INLINE void put(Word* p, WordVec words) { *reinterpret_cast<LooseWords*>(p) = words; }
GAZEOPS_INLINE WordVec get(const Word* p) { return *reinterpret_cast<const LooseWords*>(p); }

// The bfloat16 instructions are assembly, because the rest of this library must run on AVX-512 without them.
template <typename T>
GAZEOPS_INLINE Vec dot(Vec sum, WordVec a, WordVec b) {
  if constexpr (kPerWord<T> == 1) {
    return sum + (Vec)a * (Vec)b;
  } else {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
}

// The words of the elements part(0), part(1), ... laid end to end.
template <typename T, typename Part>
GAZEOPS_INLINE WordVec joined(const Part& part) {
  if constexpr (kPerWord<T> == 1) {
    return (WordVec)part(0);
  } else {
    WordVec words;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(part(0)), "v"(part(1)));
    return words;
  }
}

// The words whose lane i holds lane i of part(0), part(1), ...
template <typename T, typename Part>
GAZEOPS_INLINE WordVec zipped(const Part& part) {
  WordVec words = joined<T>(part);
  if constexpr (kPerWord<T> == 2) {
    WordVec order;
    for (int i = 0; i < kLanes; ++i) order[i] = i | (i + kLanes) << 16;
    asm("vpermw %0, %1, %0" : "+v"(words) : "v"(order));
  }
  return words;
}

// Fills kLanes columns of a panel from operands that lie along the depth: words(column, first word).
template <typename Words>
GAZEOPS_INLINE void put_transposed(Word* panel, int64_t depth, const Words& words) {
  for (int64_t d = 0; d < depth; d += kLanes) {
    Vec block[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) block[i] = (Vec)words(i, d);
    transpose(block);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) put(panel + (d + i) * kPanel, (WordVec)block[i]);
  }
}

template <typename T, int Step, int Rows>
GAZEOPS_INLINE void add_products(Vec (&sums)[Rows][kVectors], const Word* const* rows, const Word* panel, int64_t d,
                                 int64_t end) {
  do {
    WordVec right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = get(panel + d * kPanel + j * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      const WordVec left = WordVec{} + rows[i][d * Step];
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] = dot<T>(sums[i][j], left, right[j]);
    }
  } while (++d < end);
}

// sums[i] += Σ_d rows[i][d * Step] · panel[d], for a depth above 0.
template <typename T, int Step, int Rows>
GAZEOPS_INLINE void accumulate(Vec (&sums)[Rows][kVectors], const Word* const* rows, const Word* panel, int64_t depth) {
  if constexpr (kPerWord<T> > 1) return add_products<T, Step>(sums, rows, panel, 0, depth);
  // In float32 the sum's own rounding shows, and a sum of slices has less of it.
  constexpr int64_t kSlice = 128;
  for (int64_t d = 0; d < depth; d += kSlice) {
    Vec slice[Rows][kVectors] = {};
    add_products<T, Step>(slice, rows, panel, d, std::min(d + kSlice, depth));
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) sums[i][j] += slice[i][j];
    }
  }
}

// Rows of out (+)= left · panel, where word d of the left operand's row i is left[i * row_step + d * Step].
template <typename T, int Step, int Rows>
GAZEOPS_INLINE void multiply(const Word* left, int64_t row_step, const Word* panel, int64_t depth, float* out,
                             int64_t pitch, bool add) {
  const Word* rows[Rows];
  Vec sums[Rows][kVectors] = {};
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
    rows[i] = left + i * row_step;
    for (int j = 0; j < kPanel; j += 16) __builtin_prefetch(out + i * pitch + j, 1);
  }
  accumulate<T, Step>(sums, rows, panel, depth);
#pragma GCC unroll 6
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* p = out + i * pitch + j * kLanes;
      store(p, add ? sums[i][j] + load(p) : sums[i][j]);
    }
  }
}

// Writes a panel's worth of channels of the pixel at `offset`.
template <typename T>
GAZEOPS_INLINE void emit(const Output<T>& out, int64_t offset, int64_t channel, const Vec (&sums)[kVectors]) {
  Vec v[kVectors];
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; ++j) {
    const int64_t c = channel + j * kLanes;
    v[j] = sums[j];
    if (out.scale) v[j] *= load(out.scale + c);
    if (out.shift) v[j] += load(out.shift + c);
    if (out.residual) v[j] += load(out.residual + offset + c);
    if (out.relu) v[j] = max(Vec{}, v[j]);
  }
#pragma GCC unroll 4
  for (int j = 0; j < kVectors; j += kPerWord<T>) {
    put(reinterpret_cast<Word*>(out.map.data + offset + channel + j * kLanes), joined<T>([&](int h) { return v[j + h]; }));
  }
}

// The start of part i when n things are cut into nearly equal parts.
constexpr int64_t cut(int64_t n, int64_t parts, int64_t i) { return n * i / parts; }

constexpr int64_t kHeavy = 1 << 20;  // as for_each_task's `work`: each task is worth a thread

inline Tensor buffer(int64_t words) {
  return torch::stable::empty({words}, ScalarType::Float, std::nullopt,
                              torch::stable::Device(torch::headeronly::DeviceType::CPU));
}

}  // namespace gazeops::cpu::conv
