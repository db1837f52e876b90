// Convolution tap by tap: a tile's rows are pixels, read where they lie.
#include <algorithm>
#include <span>
#include <vector>

#include "convolution/weight_gradient.h"

namespace gazeops::cpu::conv {
namespace {

struct Tap {
  int64_t dy, dx, index;
};

// Place (y, x) of a grid sums the source's pixels (y, x) * stride + (dy, dx) into the output's
// (y, x) * step + (top, left).
struct Gather {
  int64_t height, width, stride, step, top, left;
  std::vector<Tap> taps;
};

// Panels [panel][tap][depth][kPanel]. Forward sums over input channels; Backward over output channels.
template <typename T, bool Backward>
GAZEOPS_STAGE void pack(const Filter filter, const std::vector<Tap>& taps, int64_t first, int64_t columns,
                        Word* panels) {
  const int64_t depth = (Backward ? filter.outs : filter.ins) / kPerWord<T>, count = taps.size();
  const auto place = [=](int64_t i, int64_t t) {
    return panels + (i / kPanel * count + t) * depth * kPanel + i % kPanel;
  };
  const auto weights_at = [=](int64_t out, int64_t tap, int64_t in) {
    return filter.data + (out * filter.taps() + tap) * filter.ins + in;
  };
  if (!filter.channels_last) {
    constexpr int kSquare = kLanes * kPerWord<T>;
    std::vector<Vec> square(filter.taps() * kSquare);
    for_each_square(Backward, {0, depth}, columns, [&](int64_t d, int64_t i) {
      for (int k = 0; k < kSquare; k += kLanes) {
        read_square(filter, filter.taps(), Backward, d * kPerWord<T> + k, first + i, &square[k], kSquare);
      }
      for (int64_t t = 0; t < count; ++t) {
        const Vec* tap = &square[taps[t].index * kSquare];
        Word* words = place(i, t) + d * kPanel;
        for (int k = 0; k < kLanes; ++k) {
          put(words + k * kPanel, zipped<T>([&](int h) { return tap[k * kPerWord<T> + h]; }));
        }
      }
    });
  } else if constexpr (Backward) {
    for (int64_t d = 0; d < depth; ++d) {
      for (int64_t t = 0; t < count; ++t) {
        for (int64_t i = 0, tap = taps[t].index; i < columns; i += kLanes) {
          const auto weights = [&](int h) {
            const int64_t out = d * kPerWord<T> + h;
            __builtin_prefetch(weights_at(out + 8, tap, first + i));
            return load(weights_at(out, tap, first + i));
          };
          put(place(i, t) + d * kPanel, zipped<T>(weights));
        }
      }
    }
  } else {
    for (int64_t i = 0; i < columns; i += kLanes) {
      for (int64_t t = 0; t < count; ++t) {
        for (int64_t d = 0, tap = taps[t].index; d < depth; d += kLanes) {
          Vec block[kLanes];
#pragma GCC unroll 16
          for (int row = 0; row < kLanes; ++row) {
            const float* weights = weights_at(first + i + row, tap, d * kPerWord<T>);
            block[row] = (Vec)joined<T>([&](int h) { return load(weights + h * kLanes); });
          }
          transpose(block);
#pragma GCC unroll 16
          for (int row = 0; row < kLanes; ++row) put(place(i, t) + (d + row) * kPanel, (WordVec)block[row]);
        }
      }
    }
  }
}

// One part of a tile's sum: `depth` words of each of its pixels, times the part of a panel that begins at `weights`.
struct Term {
  const Word* rows[kRows];
  int64_t weights, depth;
};

// A tile's pixels by each of some panels.
template <typename T>
GAZEOPS_STAGE void multiply_tile(std::span<const Term> terms, const Word* weights, int64_t panel_size, Range panels,
                                 const Output<T>& out, const int64_t* offsets, Stream next_pixels) {
  for (int64_t channel = panels.first * kPanel; channel < panels.end() * kPanel; channel += kPanel) {
    // A shallow sum is over before memory answers, so ask for the next tile's lines.
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) prefetch(out, offsets[i] + kRows * out.map.channels + channel, kPanel);
    Vec sums[kRows][kVectors] = {}, earlier[kRows][kVectors];
    for (const Term* term = terms.data(); !terms.empty();) {
      const auto word = [=](int i, int64_t d) { return term->rows[i][d]; };
      accumulate<T>(sums, word, weights + term->weights, 0, term->depth, next_pixels);
      if (term != terms.data()) for_each_sum<kRows>([&](int i, int j) GAZEOPS_LAMBDA { sums[i][j] += earlier[i][j]; });
      if (++term == terms.data() + terms.size()) break;
      for_each_sum<kRows>([&](int i, int j) GAZEOPS_LAMBDA { earlier[i][j] = std::exchange(sums[i][j], Vec{}); });
      asm("" : "+m"(earlier));  // in memory: there are no registers for them
    }
    emit(out, offsets, channel, sums);
    weights += panel_size;
  }
}

// Each task lays out a group of panels that fits its second-level cache, then runs a range of pixels past them.
template <typename T, bool Backward>
void run(const Map<T>& source, const Filter& filter, Gather g, const Output<T>& out) {
  std::erase_if(g.taps, [&](const Tap& tap) {  // those that read nothing but padding
    return tap.dy >= source.height || tap.dx >= source.width || tap.dy + (g.height - 1) * g.stride < 0 ||
           tap.dx + (g.width - 1) * g.stride < 0;
  });
  constexpr int64_t kCacheWords = 80 << 10;
  constexpr int64_t kUnit = std::max(kPanel, 16);  // channels: a whole cache line, so that no two threads write to one
  const int64_t pixels = source.batch * g.height * g.width, tiles = ceil_div(pixels, kRows), taps = g.taps.size();
  const int64_t depth = source.channels / kPerWord<T>, panel_size = taps * depth * kPanel;
  const int64_t unit_size = taps * depth * kUnit;
  if (pixels == 0) return;
  // In float32 the sum's own rounding shows, and a sum of slices has less of it.
  const int64_t slice = kPerWord<T> > 1 ? depth : 128;
  const int64_t most_units = std::max<int64_t>(kCacheWords / (unit_size + 1), 1);
  const Plan plan({.units = tiles, .most = tiles, .extra = kWeightsCost<T> / kRows},
                  {.units = out.map.channels / kUnit, .most = most_units, .extra = 16.f / kUnit});
  Tap farthest = taps ? g.taps[0] : Tap{};
  for (const Tap& tap : g.taps) farthest = {std::max(farthest.dy, tap.dy), std::max(farthest.dx, tap.dx)};

  for_each_task(plan.tasks(), kHeavy, plan.most_columns() * unit_size, [&](int64_t task, float* scratch) {
    const auto [first, count] = plan.columns(task) * (kUnit / kPanel);
    Word* packed = reinterpret_cast<Word*>(scratch);
    pack<T, Backward>(filter, g.taps, first * kPanel, count * kPanel, packed);
    // Bytes per word of depth, so that a tile fetches the next tile's pixels.
    const int64_t step = taps ? ceil_div(kRows * g.stride * sizeof(Word), count * taps) : 0;
    std::vector<Term> terms(taps * ceil_div(depth, slice));
    int64_t pixel = plan.rows(task).first * kRows, offsets[kRows];
    const int64_t end = plan.rows(task).end() * kRows;
    for (Cursor at(pixel, g.height, g.width); pixel < end;) {
      struct {
        int64_t b, y, x;
      } places[kRows];
      for (int i = 0; i < kRows; ++i) {
        places[i] = {at.b, at.y * g.stride, at.x * g.stride};
        offsets[i] = out.map.offset(at.b, at.y * g.step + g.top, at.x * g.step + g.left);
        if (++pixel < pixels) at.advance();  // the last tile fills up with its last pixel
      }
      size_t needed = 0;
      for (int64_t t = 0; t < taps; ++t) {
        const T* rows[kRows];
        for (int i = 0; i < kRows; ++i) {
          rows[i] = source.at(places[i].b, places[i].y + g.taps[t].dy, places[i].x + g.taps[t].dx);
        }
        // At the map's edges a tap may read padding for the whole tile. With a wide dilation most do.
        if (std::ranges::count(rows, source.zeros) == kRows) continue;
        for (int64_t d = 0; d < depth; d += slice) {
          Term& term = terms[needed++];
          for (int i = 0; i < kRows; ++i) term.rows[i] = reinterpret_cast<const Word*>(rows[i]) + d;
          term.weights = (t * depth + d) * kPanel, term.depth = std::min(slice, depth - d);
        }
      }
      // Of the next tile's pixels, those of the farthest tap are new.
      const int64_t next = source.offset(at.b, at.y * g.stride + farthest.dy, at.x * g.stride + farthest.dx);
      multiply_tile({terms.data(), needed}, packed, panel_size, {first, count}, out, offsets,
                    Stream(source.data + next, step));
    }
  });
}

// For sum_outer_products: items are the gradient's pixels, and columns are (tap, input channel).
template <typename T>
struct Pixels {
  static constexpr int kPlanes = 1, kPixels = 1;
  static constexpr int64_t kBlock = 512, kDepth = 112;
  Map<T> grad, x;
  Window window;

  int64_t items() const { return grad.batch * grad.height * grad.width; }
  int64_t columns() const { return window.taps() * window.ins; }

  // Where an item's pixels begin, in `grad` and in `x`.
  std::pair<int64_t, int64_t> offsets(int64_t item) const {
    const Cursor at(item, grad.height, grad.width);
    return {item * grad.channels, x.offset(at.b, at.y * window.stride, at.x * window.stride)};
  }

  void pack(Range items, const Panels& grads, const Panels& inputs) const {
    pack_columns(grad, items, 1, 0, 0, grads, 0, grads.columns.count, grads.columns.first);
    for (int64_t i = 0, n; i < inputs.columns.count; i += n) {
      const int64_t tap = (inputs.columns.first + i) / window.ins, channel = (inputs.columns.first + i) % window.ins;
      n = std::min(inputs.columns.count - i, window.ins - channel);
      pack_columns(x, items, window.stride, window.dy(tap), window.dx(tap), inputs, i, n, channel);
    }
  }

  // Columns i to i + n come from the map's channels from `channel` on, at each pixel * stride + (dy, dx).
  GAZEOPS_STAGE void pack_columns(const Map<T> map, Range items, int64_t stride, int64_t dy, int64_t dx,
                                  const Panels to, int64_t i, int64_t n, int64_t channel) const {
    const auto [first, count] = items;
    Cursor at(first, grad.height, grad.width);
    for (int64_t d = 0; d * kPerWord<T> < count; ++d) {
      const T* rows[kPerWord<T>];
      for (int h = 0; h < kPerWord<T>; ++h, at.advance()) {
        rows[h] =
            d * kPerWord<T> + h < count ? map.at(at.b, at.y * stride + dy, at.x * stride + dx) + channel : map.zeros;
      }
      for (int64_t c = 0; c < n; c += kPanel) {
        Word* words = to.at(0, d, i + c);
        for (const T* row : rows) {
          for (int64_t j = 0; j < kPanel; j += 64 / sizeof(T)) {
            __builtin_prefetch(row + 12 * stride * map.channels + c + j);
          }
        }
#pragma GCC unroll 4
        for (int j = 0; j < kPanel; j += kLanes) {
          put(words + j, zipped<T>([&](int h) { return load(rows[h] + c + j); }));
        }
      }
    }
  }
};

}  // namespace

template <typename T>
void Direct<T>::forward(const Map<T>& x, const Filter& filter, const Output<T>& out) {
  Gather g = {out.map.height, out.map.width, filter.stride, 1, 0, 0};
  for (int64_t t = 0; t < filter.taps(); ++t) g.taps.push_back({filter.dy(t), filter.dx(t), t});
  run<T, false>(x, filter, g, out);
}

// With a stride, only some taps reach a pixel of the input: which ones, depends on its place modulo the stride.
template <typename T>
void Direct<T>::input_gradient(const Map<T>& grad, const Filter& filter, const Output<T>& out) {
  const int64_t step = filter.stride;
  for (int64_t top = 0; top < std::min(step, out.map.height); ++top) {
    for (int64_t left = 0; left < std::min(step, out.map.width); ++left) {
      Gather g = {ceil_div(out.map.height - top, step), ceil_div(out.map.width - left, step), 1, step, top, left};
      for (int64_t t = 0; t < filter.taps(); ++t) {
        const int64_t dy = top - filter.dy(t), dx = left - filter.dx(t);
        if (dy % step == 0 && dx % step == 0) g.taps.push_back({dy / step, dx / step, t});
      }
      run<T, true>(grad, filter, g, out);
    }
  }
}

template <typename T>
void Direct<T>::weight_gradient(const Map<T>& grad, const Map<T>& x, const Filter& out) {
  sum_outer_products<T>(Pixels<T>{grad, x, out}, out);
}

template struct Direct<float>;
#ifdef __AVX512F__
template struct Direct<BFloat16>;
#endif

}  // namespace gazeops::cpu::conv
