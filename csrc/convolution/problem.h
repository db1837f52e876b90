// Convolutions on channels_last maps, from float32 weights. Weights are rounded and laid out as they are read, and
// their gradient is written as float32, so mixed precision needs no casts and nothing is cached between calls.
#pragma once

#include "core/scheduler.h"

namespace gazeops::cpu::conv {

constexpr int64_t kChannelStep = 64;  // channel counts are multiples of this, so no loop has a ragged end

// Laying out the weights takes as long as multiplying this many more pixels, or tiles, by them.
template <typename T>
constexpr float kWeightsCost = 80 / sizeof(T);

template <typename T>
struct Map {
  T* data;
  int64_t batch, height, width, channels;
  const T* zeros;  // a pixel of the padding

  int64_t offset(int64_t b, int64_t y, int64_t x) const { return ((b * height + y) * width + x) * channels; }
  bool holds(int64_t b, int64_t y, int64_t x) const { return b < batch && y >= 0 && y < height && x >= 0 && x < width; }
  const T* at(int64_t b, int64_t y, int64_t x) const { return holds(b, y, x) ? data + offset(b, y, x) : zeros; }
};

// A place on a [batch, height, width] grid, which moves on without dividing.
struct Cursor {
  int64_t height, width, b, y, x;

  Cursor(int64_t index, int64_t height, int64_t width)
      : height(height), width(width), b(index / width / height), y(index / width % height), x(index % width) {}
  void advance() {
    if (++x == width && (x = 0, ++y == height)) y = 0, ++b;
  }
};

// The weights' shape, [outs, ins, height, width], and how they slide over the map.
struct Window {
  int64_t outs, ins, height, width, stride, pad, dilation;

  int64_t taps() const { return height * width; }
  int64_t size() const { return outs * ins * taps(); }
  // Where a tap reads the input, from the output's place times the stride.
  int64_t dy(int64_t tap) const { return tap / width * dilation - pad; }
  int64_t dx(int64_t tap) const { return tap % width * dilation - pad; }
};

// Winograd's tiles along one side of a map. A dilated window reads every `dilation`-th pixel, and so does a tile.
struct Tiling {
  int64_t length, tile, dilation;

  int64_t count() const {
    return length / (tile * dilation) * dilation + std::min(dilation, length % (tile * dilation));
  }
  int64_t first(int64_t i) const { return dilation == 1 ? i * tile : i / dilation * tile * dilation + i % dilation; }
  int64_t inside(int64_t first) const {  // how many of a tile's pixels the map has
    return first + (tile - 1) * dilation < length ? tile : ceil_div(length - first, dilation);
  }
};

// Dense weights, or their gradient: [outs][taps][ins] if channels_last, else [outs][ins][taps].
struct Filter : Window {
  float* data;
  bool channels_last;
};

// What happens to a sum on its way out: relu(sum * scale + shift + residual). Each part is optional.
template <typename T>
struct Output {
  Map<T> map;
  const float *scale, *shift;
  const T* residual;
  bool relu;
};

// Each in two forms: tap by tap for any window, and Winograd's F(Height × Width, 3×3) for 3×3 windows that keep the
// map's size.
template <typename T>
struct Direct {
  static void forward(const Map<T>& x, const Filter& filter, const Output<T>& out);
  static void input_gradient(const Map<T>& grad, const Filter& filter, const Output<T>& out);
  static void weight_gradient(const Map<T>& grad, const Map<T>& x, const Filter& out);
};

template <typename T, int Height, int Width>
struct Winograd {
  static void forward(const Map<T>& x, const Filter& filter, const Output<T>& out);
  static void input_gradient(const Map<T>& grad, const Filter& filter, const Output<T>& out);
  static void weight_gradient(const Map<T>& grad, const Map<T>& x, const Filter& out);
};

}  // namespace gazeops::cpu::conv
