// The two loops behind every strip kernel. Vectors run along the channels for channels_last, else along a row.
#include "cpu/launch.h"
#include "strips/kernels.h"

namespace gazeops::cpu {
namespace {

using strips::Operands;

// Longer sums are taken in parts, which keeps their rounding error as low as PyTorch's.
constexpr int64_t kLongestSum = 56;

struct Math {
  static GAZEOPS_INLINE Vec sigmoid(Vec x) { return cpu::sigmoid(x); }
};

// Calls body(start, count) for each vector of a run. Whole vectors get a constant count, so they need no masks.
template <typename Body>
GAZEOPS_INLINE void for_each_vector(int64_t length, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= length; i += kLanes) body(i, std::integral_constant<int64_t, kLanes>());
  if (i < length) body(i, length - i);
}

template <typename T>
GAZEOPS_INLINE Vec read(const void* base, int64_t index, int64_t count) {
  return load(static_cast<const T*>(base) + index, count);
}

// Where one row of a map lies, with its strips.
template <typename T, bool ChannelsLast>
struct Line {
  int64_t map, row, col;

  Line(const Operands& o, int64_t outer, int64_t y)
      : map((outer * o.height + y) * o.width * o.inner),
        row((outer * o.height + y) * o.inner),
        col(outer * o.width * o.inner) {}

  // Calls body(offset in the line, channel, count) for each vector of the pixels from `left` to `right`.
  template <typename Body>
  GAZEOPS_INLINE void walk(const Operands& o, int64_t left, int64_t right, const Body& body) const {
    for (int64_t x = left; x < (ChannelsLast ? right : left + 1); ++x) {
      for_each_vector(ChannelsLast ? o.inner : right - left, [&](int64_t i, auto n) __attribute__((always_inline)) {
        body(ChannelsLast ? x * o.inner + i : x + i, i, n);
      });
    }
  }

  GAZEOPS_INLINE Vec row_of(const void* rows, int64_t channel, int64_t n) const {
    return ChannelsLast ? read<T>(rows, row + channel, n) : splat(static_cast<const T*>(rows)[row]);
  }

  template <typename Formula, typename... Rest>
  GAZEOPS_INLINE auto evaluate(const Operands& o, int64_t i, int64_t channel, int64_t n, Rest... rest) const {
    Vec maps[3] = {}, row_value = {}, col_value = {};
    for (int k = 0; k < Formula::kMaps; ++k) maps[k] = read<T>(o.maps[k], map + i, n);
    if constexpr (Formula::kStrips) {
      row_value = row_of(o.rows, channel, n);
      col_value = read<T>(o.cols, col + i, n);
    }
    return Formula::template at<Math>(maps, row_value, col_value, rest...);
  }
};

// The operands come by value: the compiler then knows that no store changes them.
template <typename Formula, typename T, bool ChannelsLast>
void spread_lines(const Operands o, int64_t outer, int64_t top, int64_t bottom) {
  for (int64_t y = top; y < bottom; ++y) {
    const Line<T, ChannelsLast> line(o, outer, y);
    line.walk(o, 0, o.width, [&](int64_t i, int64_t channel, auto n) __attribute__((always_inline)) {
      Vec value = line.template evaluate<Formula>(o, i, channel, n, o.skip);
      if (o.row_grad) {
        value += line.row_of(o.row_grad, channel, n) * o.row_scale;
        value += read<T>(o.col_grad, line.col + i, n) * o.col_scale;
      }
      store(static_cast<T*>(o.out) + line.map + i, value, n);
    });
  }
}

// Writes these rows' sums, and leaves their share of the column sums in `col_sums`. Both that and `scratch`, which
// holds two pixels, are padded to whole vectors: a load stalls on a masked store that it overlaps.
template <typename Formula, typename T, bool ChannelsLast>
void reduce_lines(const Operands o, int64_t outer, int64_t top, int64_t bottom, float* col_sums, float* scratch) {
  const int64_t pixel = ChannelsLast ? round_up(o.inner) : 1;
  std::fill_n(col_sums, round_up(o.width * pixel), 0.f);
  for (int64_t y = top; y < bottom; ++y) {
    const Line<T, ChannelsLast> line(o, outer, y);
    T* out = static_cast<T*>(o.row_out) + line.row;
    float* col_sum = col_sums;
    const auto row_term = [&](int64_t i, int64_t channel, auto n) __attribute__((always_inline)) {
      const auto terms = line.template evaluate<Formula>(o, i, channel, n);
      store(col_sum, load(col_sum) + terms.col);
      col_sum += kLanes;
      return terms.row;
    };
    if constexpr (ChannelsLast) {
      float *part = scratch, *total = scratch + pixel;
      std::fill_n(scratch, 2 * pixel, 0.f);
      for (int64_t left = 0; left < o.width; left += kLongestSum) {
        const int64_t right = std::min(left + kLongestSum, o.width);
        line.walk(o, left, right, [&](int64_t i, int64_t c, auto n) __attribute__((always_inline)) {
          store(part + c, load(part + c) + row_term(i, c, n));
        });
        for (int64_t c = 0; c < pixel; c += kLanes) {
          store(total + c, load(total + c) + load(part + c));
          store(part + c, Vec{});
        }
      }
      for_each_vector(o.inner, [&](int64_t c, auto n) { store(out + c, load(total + c) * o.row_scale, n); });
    } else {
      Vec total = {};
      line.walk(o, 0, o.width, [&](int64_t i, int64_t c, auto n) __attribute__((always_inline)) {
        total += row_term(i, c, n);
      });
      *out = T(sum(total) * o.row_scale);
    }
  }
}

// Adds up the column sums of `bands` bands, `size` floats apart.
template <typename T>
void write_columns(const Operands& o, int64_t outer, const float* sums, int64_t bands, int64_t size) {
  const int64_t length = o.inner > 1 ? o.inner : o.width, runs = o.inner > 1 ? o.width : 1;
  T* out = static_cast<T*>(o.col_out) + outer * o.width * o.inner;
  for (int64_t run = 0; run < runs; ++run, sums += round_up(length), out += length) {
    for_each_vector(length, [&](int64_t i, auto n) {
      Vec total = {};
      for (int64_t band = 0; band < bands; ++band) total += load(sums + band * size + i);
      store(out + i, total * o.col_scale, n);
    });
  }
}

// Rows per task. It does not depend on the number of threads, so neither do the sums.
int64_t band_height(const Operands& o, int64_t least, int64_t most) {
  constexpr int64_t kTasks = 64, kElements = 1 << 14;
  const int64_t worth_a_task = ceil_div(kElements, o.width * o.inner);
  const int64_t height = std::max({ceil_div(o.height, ceil_div(kTasks, o.outer)), worth_a_task, least});
  return ceil_div(o.height, ceil_div(o.height, std::min(height, most)));
}

struct Device {
  template <typename Formula>
  static void spread(const Operands& o, const Tensor& out) {
    prefer_huge_pages(out);
    const int64_t height = band_height(o, 1, o.height), bands = ceil_div(o.height, height);
    void (*lines)(Operands, int64_t, int64_t, int64_t);
    dispatch(out.scalar_type(), [&]<typename T>(T) {
      lines = o.inner > 1 ? spread_lines<Formula, T, true> : spread_lines<Formula, T, false>;
    });
    for_each_task(o.outer * bands, height * o.width * o.inner, 0, [&](int64_t task, float*) {
      const int64_t top = task % bands * height;
      lines(o, task / bands, top, std::min(top + height, o.height));
    });
  }

  template <typename Formula>
  static void reduce(const Operands& o, const Tensor& like) {
    void (*lines)(Operands, int64_t, int64_t, int64_t, float*, float*);
    void (*columns)(const Operands&, int64_t, const float*, int64_t, int64_t);
    dispatch(like.scalar_type(), [&]<typename T>(T) {
      lines = o.inner > 1 ? reduce_lines<Formula, T, true> : reduce_lines<Formula, T, false>;
      columns = write_columns<T>;
    });
    const int64_t height = band_height(o, 14, kLongestSum), bands = ceil_div(o.height, height);
    const int64_t work = height * o.width * o.inner, row_floats = 2 * round_up(o.inner);
    const int64_t size = o.inner > 1 ? o.width * round_up(o.inner) : round_up(o.width);
    if (bands == 1) {
      return for_each_task(o.outer, work, size + row_floats, [&](int64_t outer, float* scratch) {
        lines(o, outer, 0, o.height, scratch, scratch + size);
        columns(o, outer, scratch, 1, size);
      });
    }
    const Tensor memory = torch::stable::new_empty(like, {o.outer * bands * size}, ScalarType::Float);
    float* sums = static_cast<float*>(memory.data_ptr());
    for_each_task(o.outer * bands, work, row_floats, [&](int64_t task, float* scratch) {
      const int64_t top = task % bands * height;
      lines(o, task / bands, top, std::min(top + height, o.height), sums + task * size, scratch);
    });
    for_each_task(o.outer, bands * size, 0,
                  [&](int64_t outer, float*) { columns(o, outer, sums + outer * bands * size, bands, size); });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CPU, m) { strips::Kernels<Device>::add_to(m); }

}  // namespace gazeops::cpu
