// A 3×3 max-pool of stride 2 after the norm and ReLU. Those keep or reverse the order of a channel's values, so the
// pool can pick from x itself, and the norm is left with a quarter of the map.
#pragma once

#include "norm/walk.cuh"

namespace gazeops::cuda {

struct Windows {
  int height, width;  // of x
  int rows, columns;  // of the pooled map
  const void* x;
  void *picked, *x_grad;
  uint32_t* places;  // four bits for each pooled element: 3 × row + column in its window
};

struct Window {
  int row, column;
  int64_t centre;  // x's pixel

  __device__ __forceinline__ Window(const Windows& w, int64_t pixel) {
    const int64_t line = pixel / w.columns, sample = line / w.rows;
    row = line - sample * w.rows, column = pixel - line * w.columns;
    centre = (sample * w.height + 2 * row) * w.width + 2 * column;
  }
  __device__ __forceinline__ bool holds(const Windows& w, int down, int right) const {
    return unsigned(2 * row + down) < unsigned(w.height) && unsigned(2 * column + right) < unsigned(w.width);
  }
};

// `o` describes the pooled map. As in PyTorch, the first of equal values wins, and a NaN beats all.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResident) pick_maxima(norm::Operands o, Tiling t, Windows w) {
  const Walker at(o, t);
  float sign[kWide];
#pragma unroll
  for (int i = 0; i < kWide; ++i) sign[i] = (o.weight[at.channel + i] > 0) - (o.weight[at.channel + i] < 0);
#pragma unroll 1
  for (int64_t pixel = at.first; pixel < o.pixels; pixel += at.step) {
    const Window window(w, pixel);
    Eight<T> x[9] = {};
#pragma unroll
    for (int k = 0; k < 9; ++k) {
      if (!window.holds(w, k / 3 - 1, k % 3 - 1)) continue;
      x[k] = Eight<T>::load(w.x, (window.centre + (k / 3 - 1) * w.width + k % 3 - 1) * o.channels + at.channel);
    }
    float picked[kWide];
    uint32_t places = 0;
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      float best = -INFINITY;
      uint32_t place = 4;
      picked[i] = x[4][i];
#pragma unroll
      for (int k = 0; k < 9; ++k) {
        const float key = x[k][i] * sign[i];
        if (window.holds(w, k / 3 - 1, k % 3 - 1) && (key > best || key != key)) best = key, picked[i] = x[k][i], place = k;
      }
      places |= place << 4 * i;
    }
    Eight<T>::of(picked).store(w.picked, pixel * o.channels + at.channel);
    w.places[(pixel * o.channels + at.channel) / kWide] = places;
  }
}

// A thread takes a window's centre and the three pixels after it, which lie in this window and the three after it.
template <typename T, typename Gradient>
__global__ void __launch_bounds__(kThreads, kResident) spread_maxima(norm::Operands o, Tiling t, Windows w, float share) {
  const Walker at(o, t);
  Gradient gradient;
  wait_for_last_kernel();
  gradient.prepare(o, at.channel, share);
#pragma unroll 1
  for (int64_t pixel = at.first; pixel < o.pixels; pixel += at.step) {
    const Window window(w, pixel);
    const auto index_in_x = [&](int k) { return (window.centre + k / 2 * w.width + k % 2) * o.channels + at.channel; };
    Eight<T> x[4] = {}, grads[4] = {};
    uint32_t places[4] = {}, passed[4] = {};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (o.live && window.holds(w, k / 2, k % 2)) x[k] = Eight<T>::load(w.x, index_in_x(k), true);
      if (window.row + k / 2 >= w.rows || window.column + k % 2 >= w.columns) continue;
      const int64_t index = (pixel + k / 2 * w.columns + k % 2) * o.channels + at.channel;
      grads[k] = Eight<T>::load(o.grad, index), places[k] = w.places[index / kWide], passed[k] = o.mask[index / kWide];
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      float values[kWide];
#pragma unroll
      for (int i = 0; i < kWide; ++i) {
        float sum = 0;
#pragma unroll
        for (int from = 0; from < 4; ++from) {
          const int row = 1 + k / 2 - from / 2 * 2, column = 1 + k % 2 - from % 2 * 2;
          if (row < 0 || column < 0) continue;
          if ((places[from] >> 4 * i & 15) == 3 * row + column && passed[from] >> i & 1) sum += grads[from][i];
        }
        values[i] = gradient.of(i, sum, x[k][i]);
      }
      if (window.holds(w, k / 2, k % 2)) Eight<T>::of(values).store(w.x_grad, index_in_x(k));
    }
  }
}

}  // namespace gazeops::cuda
