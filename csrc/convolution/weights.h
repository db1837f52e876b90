// Reads and writes weights a vector of channels at a time, in either format. In NCHW a channel's taps are neighbours,
// so such vectors come from transposing.
#pragma once

#include "convolution/plan.h"
#include "convolution/problem.h"

namespace gazeops::cpu::conv {

// Fewer taps than this are moved one number at a time: that is quicker than a transposition.
constexpr int kFewTaps = 3;

// Fills to[tap * pitch + k], for k < kLanes, with the weights of channel `summed` + k and a vector of channels from
// `column` on. Forward sums over input channels; backward over output channels. `taps` is the filter's own number,
// which a caller may know as a constant.
GAZEOPS_INLINE void read_square(const Filter& filter, int64_t taps, bool backward, int64_t summed, int64_t column,
                                Vec* to, int64_t pitch) {
  const int64_t row = filter.ins * taps, out = backward ? summed : column, in = backward ? column : summed;
  const float* first = filter.data + out * row + (filter.channels_last ? in : in * taps);
  const int64_t ahead = filter.channels_last ? 32 : 2 * kLanes * taps;
  Vec block[kLanes];
  if (filter.channels_last || !backward) {
#pragma GCC unroll 1
    for (int64_t part = 0, tap = 0, k = 0; part < taps; ++part) {
      const float* from = first + part * (filter.channels_last ? filter.ins : kLanes);
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) __builtin_prefetch(from + j * row + ahead), block[j] = load(from + j * row);
      if (!backward) transpose(block);
      if (filter.channels_last) {
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) to[part * pitch + j] = block[j];
      } else {
#pragma GCC unroll 16
        for (int j = 0; j < kLanes; ++j) {
          to[tap * pitch + k] = block[j];
          if (++tap == taps) tap = 0, ++k;
        }
      }
    }
    return;
  }
#pragma GCC unroll 1
  for (int k = 0; k < kLanes; ++k, first += row) {
    for (int64_t i = 0; i < kLanes * taps; i += 16) __builtin_prefetch(first + ahead + i);
    int64_t tap = 0;
    for (; tap + kFewTaps <= taps; tap += kLanes) {
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) block[j] = load(first + j * taps + tap, taps - tap);
      transpose(block);
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) {
        if (tap + j < taps) to[(tap + j) * pitch + k] = block[j];
      }
    }
    for (; tap < taps; ++tap) {
      Vec v;
#pragma GCC unroll 16
      for (int j = 0; j < kLanes; ++j) v[j] = first[j * taps + tap];
      to[tap * pitch + k] = v;
    }
  }
}

// Calls body(word, column) for the corner of each square, in the order in which the weights lie.
GAZEOPS_INLINE void for_each_square(bool backward, Range words, int64_t columns, const auto& body) {
  const int64_t outer = backward ? words.count : columns, inner = backward ? columns : words.count;
  for (int64_t i = 0; i < outer; i += kLanes) {
    for (int64_t j = 0; j < inner; j += kLanes) body(words.first + (backward ? i : j), backward ? j : i);
  }
}

// Writes weights(tap), each for a vector of input channels from `in` on, to one output channel's `row`.
GAZEOPS_INLINE void write_taps(const Filter& filter, int64_t taps, float* row, int64_t in, const auto& weights) {
  if (filter.channels_last) {
    for (int64_t tap = 0; tap < taps; ++tap) store(row + tap * filter.ins + in, weights(tap));
    return;
  }
  int64_t tap = 0;
  for (; tap + kFewTaps <= taps; tap += kLanes) {
    Vec block[kLanes];
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) block[j] = tap + j < taps ? weights(tap + j) : Vec{};
    transpose(block);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) store(row + (in + j) * taps + tap, block[j], taps - tap);
  }
  for (; tap < taps; ++tap) {
    const Vec v = weights(tap);
#pragma GCC unroll 16
    for (int j = 0; j < kLanes; ++j) row[(in + j) * taps + tap] = v[j];
  }
}

}  // namespace gazeops::cpu::conv
