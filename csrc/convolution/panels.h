// The convolutions' use of the register tile. Its right operand comes in panels, [depth in words][kPanel].
#pragma once

#include "convolution/plan.h"
#include "convolution/problem.h"
#include "core/tile.h"

// A hot loop gets a function of its own, with all that it calls inside. In a larger one it would run out of registers.
#define GAZEOPS_STAGE __attribute__((noinline, flatten))

namespace gazeops::cpu::conv {

constexpr int kVectors = kTileVectors, kRows = tile_rows(kVectors), kPanel = kVectors * kLanes;
// Added to the distance between buffers that are walked together, so that they fall into different cache sets.
constexpr int64_t kSkew = 16;

// Memory that is needed soon. A product asks for `step` more bytes of it with each word of its depth, so that they
// arrive while it computes. Asked for all at once, they would stall it.
struct Stream {
  uintptr_t at;
  int64_t step;

  Stream(const void* first, int64_t step) : at(reinterpret_cast<uintptr_t>(first)), step(step) {}
  GAZEOPS_INLINE void turn() { __builtin_prefetch(reinterpret_cast<const void*>(at += step), 0, 2); }
};

// sums[i] += Σ_d word(i, d) · panel[d], for d from `first` up to a larger `end`.
template <typename T, int Rows>
GAZEOPS_INLINE void accumulate(Vec (&sums)[Rows][kVectors], const auto& word, const Word* panel, int64_t first,
                               int64_t end, auto&... streams) {
  const auto left = [&](int i, int64_t d) GAZEOPS_LAMBDA {
    if (i == 0) (streams.turn(), ...);
    return WordVec{} + word(i, d);
  };
  add_products<T>(sums, first, end, left,
                  [=](int j, int64_t d) GAZEOPS_LAMBDA { return get(panel + d * kPanel + j * kLanes); });
}

// `count` rows of out (+)= left · panel, where word d of the left operand's row i is left[i * row_step + d * Step].
template <typename T, int Step, int Rows, typename... Streams>
GAZEOPS_STAGE void multiply(int64_t count, const Word* left, int64_t row_step, const Word* panel, int64_t depth,
                            float* out, int64_t pitch, bool add, Streams& __restrict... streams) {
  if constexpr (Step > 1) row_step = 1;  // the left operand is a panel too; a constant saves registers
  for (; count > 0; count -= Rows, left += Rows * row_step, out += Rows * pitch) {
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
      for (int j = 0; j < kPanel; j += 16) __builtin_prefetch(out + i * pitch + j, 1);
    }
    Vec sums[Rows][kVectors] = {};
    accumulate<T>(sums, [=](int i, int64_t d) { return left[i * row_step + d * Step]; }, panel, 0, depth, streams...);
#pragma GCC unroll 6
    for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) {
        float* p = out + i * pitch + j * kLanes;
        store(p, add ? sums[i][j] + load(p) : sums[i][j]);
      }
    }
  }
}

// Asks for the lines that `emit` will touch, for `count` elements from `offset` on.
template <typename T>
GAZEOPS_INLINE void prefetch(const Output<T>& out, int64_t offset, int count) {
  for (int i = 0; i < count; i += 64 / sizeof(T)) {
    __builtin_prefetch(out.map.data + offset + i, 1);
    if (out.residual) __builtin_prefetch(out.residual + offset + i);
  }
}

// Calls body(i, j) for each vector of a register tile.
template <int Rows>
GAZEOPS_INLINE void for_each_sum(const auto& body) {
#pragma GCC unroll 24
  for (int k = 0; k < Rows * kVectors; ++k) body(k / kVectors, k % kVectors);
}

// Finishes a panel's worth of channels of the pixels at `offsets`, and writes them.
template <typename T, int Rows>
GAZEOPS_INLINE void emit(const Output<T>& out, const int64_t* offsets, int64_t channel, Vec (&v)[Rows][kVectors]) {
  const auto each = [](const auto& body) GAZEOPS_LAMBDA { for_each_sum<Rows>(body); };
  if (out.scale) each([&](int i, int j) GAZEOPS_LAMBDA { v[i][j] *= load(out.scale + channel + j * kLanes); });
  if (out.shift) each([&](int i, int j) GAZEOPS_LAMBDA { v[i][j] += load(out.shift + channel + j * kLanes); });
  if (out.residual) {
    each([&](int i, int j) GAZEOPS_LAMBDA { v[i][j] += load(out.residual + offsets[i] + channel + j * kLanes); });
  }
  if (out.relu) each([&](int i, int j) GAZEOPS_LAMBDA { v[i][j] = max(Vec{}, v[i][j]); });
  T* first = out.map.data + channel;
  each([&](int i, int j) GAZEOPS_LAMBDA {
    if (j % kPerWord<T>) return;
    put(reinterpret_cast<Word*>(first + offsets[i] + j * kLanes), joined<T>([&](int h) { return v[i][j + h]; }));
  });
}

// Uninitialised words that all threads share.
struct Buffer {
  Tensor memory;
  Word* data;

  explicit Buffer(int64_t words)
      : memory(torch::stable::empty({words}, ScalarType::Float, std::nullopt,
                                    torch::stable::Device(torch::headeronly::DeviceType::CPU))),
        data(static_cast<Word*>(memory.data_ptr())) {
    prefer_huge_pages(memory);
  }
};

}  // namespace gazeops::cpu::conv
