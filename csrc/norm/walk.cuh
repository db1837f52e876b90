// How the norm's kernels cover a [pixels, channels] map. A thread keeps eight channels, which are one byte of the mask.
// In each turn the whole grid takes one run of pixels, so a pass that goes the other way starts on what is in the L2.
#pragma once

#include "core/pack.cuh"
#include "norm/kernels.h"

namespace gazeops::cuda {

constexpr int kThreads = 256, kResident = 2, kWide = 8;

struct Tiling {
  int lanes;               // threads side by side along the channels; the rest of the block takes the following pixels
  unsigned chunks, bands;  // blocks along the channels, and along the pixels
  int turns, rest;         // whole turns, and the pixels of a last, partial one
  norm::Sums* partials;    // [channels, bands]

  int64_t blocks() const { return int64_t(chunks) * bands; }
  constexpr int rows() const { return kThreads / lanes; }
};

inline Tiling tile(const norm::Operands& o, const Tensor& on) {
  const int64_t groups = o.channels / kWide, lanes = std::min<int64_t>(groups & -groups, kWarp), rows = kThreads / lanes;
  const int64_t chunks = groups / lanes, wave = std::max<int64_t>(kResident * multiprocessors(on) / chunks, 1);
  // A thread takes 4 pixels or more to repay its constants, and at most 256 so that its float32 sums stay accurate.
  const int64_t waves = ceil_div(o.pixels, 256 * rows * wave);
  const int64_t bands = std::max<int64_t>(std::min(waves * wave, ceil_div(o.pixels, 4 * rows)), 1);
  STD_TORCH_CHECK(bands * std::max(chunks, rows) <= INT32_MAX, "the tensor is too large for one CUDA grid");
  return {int(lanes), unsigned(chunks), unsigned(bands), int(o.pixels / (bands * rows)), int(o.pixels % (bands * rows))};
}

template <typename T>
struct Eight {
  static constexpr int kSize = Pack<T>::kSize;
  Pack<T> packs[kWide / kSize];

  // A map's last reader leaves the L2 to what it writes.
  static __device__ __forceinline__ Eight load(const void* map, int64_t index, bool last_use = false) {
    const uint4* words = reinterpret_cast<const uint4*>(static_cast<const T*>(map) + index);
    Eight eight;
#pragma unroll
    for (int i = 0; i < kWide / kSize; ++i) {
      const uint4 word = last_use ? __ldcs(words + i) : words[i];
      eight.packs[i] = {word.x, word.y, word.z, word.w};
    }
    return eight;
  }
  static __device__ __forceinline__ Eight of(const float* values) {
    Eight eight;
#pragma unroll
    for (int i = 0; i < kWide; i += kSize) eight.packs[i / kSize] = Pack<T>::of(values + i);
    return eight;
  }
  __device__ __forceinline__ void store(void* map, int64_t index) const {
    *reinterpret_cast<Eight*>(static_cast<T*>(map) + index) = *this;
  }
  __device__ __forceinline__ float operator[](int i) const { return packs[i / kSize][i % kSize]; }
};

struct Walker {
  int band, row, count;  // `count` is how many pixels this thread takes
  int64_t channel, first, step, channels;

  __device__ __forceinline__ Walker(const norm::Operands& o, const Tiling& t)
      : band(blockIdx.x / t.chunks),
        row(threadIdx.x / t.lanes),
        count(t.turns + (band * t.rows() + row < t.rest)),
        channel(int64_t(blockIdx.x % t.chunks * t.lanes + threadIdx.x % t.lanes) * kWide),
        first(band * t.rows() + row),
        step(t.bands * t.rows()),
        channels(o.channels) {}

  // Calls use(index, load(index)) for each pixel, with `Slots` loads in flight. `prepare` runs behind the first ones.
  template <int Slots, bool FromTheEnd, typename Load, typename Prepare, typename Use>
  __device__ __forceinline__ void walk(const Load& load, const Prepare& prepare, const Use& use) const {
    const int64_t stride = (FromTheEnd ? -step : step) * channels;
    int64_t index = (FromTheEnd ? first + (count - 1) * step : first) * channels + channel;
    int left = count;
    decltype(load(index)) loaded[Slots] = {};
    const auto fetch = [&] {
#pragma unroll
      for (int k = 0; k < Slots; ++k) {
        if (k < left) loaded[k] = load(index + k * stride);
      }
    };
    fetch();
    prepare();
#pragma unroll 1
    while (left > 0) {
#pragma unroll
      for (int k = 0; k < Slots; ++k) {
        if (k < left) use(index + k * stride, loaded[k]);
      }
      index += Slots * stride, left -= Slots;
      fetch();
    }
  }
};

}  // namespace gazeops::cuda
