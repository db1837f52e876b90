// 3×3 convolution by Winograd's method: transform the tiles and the weights, multiply plane by plane, transform back.
// The transforms and sums are in float32; only the two factors are rounded to the maps' type.
#include <numeric>

#include "convolution/transforms.h"
#include "convolution/weight_gradient.h"

namespace gazeops::cpu::conv {
namespace {

// The transform back magnifies the rounding of the sums, and a sum of short slices has less of it.
constexpr int64_t kFloatSlice = 32;

// The tiles of a batch of maps, in the order of their first pixels.
struct Grid {
  int64_t batch, dilation;
  Tiling down, across;

  template <typename Tile>
  static Grid of(const auto& map, int64_t dilation) {
    return {map.batch, dilation, {map.height, Tile::kHeight, dilation}, {map.width, Tile::kWidth, dilation}};
  }
  int64_t tiles() const { return batch * down.count() * across.count(); }
  Cursor at(int64_t tile) const { return {tile, down.count(), across.count()}; }
  int64_t top(const Cursor& at) const { return down.first(at.y); }
  int64_t left(const Cursor& at) const { return across.first(at.x); }
};

// A tile's own pixels in a map, with a border around them.
template <typename T, typename Tile, int Border>
struct Patch {
  static constexpr int kHeight = Tile::kHeight + 2 * Border, kWidth = Tile::kWidth + 2 * Border;
  const T* pixels[kHeight][kWidth];
  int64_t ahead;  // from a pixel to its like in a later tile, which is fetched meanwhile

  GAZEOPS_INLINE void aim(const Map<T>& map, const Grid& grid, const Cursor& at, bool present = true) {
    const int64_t step = grid.dilation, top = grid.top(at) - Border * step, left = grid.left(at) - Border * step;
    ahead = std::max<int64_t>(2, step) * Tile::kWidth * map.channels;
#pragma GCC unroll 1
    for (int r = 0; r < kHeight; ++r) {
      const uint64_t width = present && map.holds(at.b, top + r * step, 0) ? map.width : 0;
      const int64_t row = map.offset(at.b, top + r * step, left);
      for (int c = 0; c < kWidth; ++c) {
        pixels[r][c] = uint64_t(left + c * step) < width ? map.data + row + c * step * map.channels : map.zeros;
      }
    }
  }

  GAZEOPS_INLINE void transform(int64_t channel, const auto& put) const {
    const auto entry = [&](int r, int c) GAZEOPS_LAMBDA {
      if (c >= 2 * Border) __builtin_prefetch(pixels[r][c] + ahead + channel, 0, 2);
      return load(pixels[r][c] + channel);
    };
    if constexpr (Border) {
      Tile::inputs_to_planes(entry, put);
    } else {
      Tile::gradients_to_planes(entry, put);
    }
  }
};

// Writes a vector of words to each plane. transform(h, put) makes part h of the words, which are joined or zipped.
template <typename T, typename Tile, bool Zip>
GAZEOPS_INLINE void put_planes(Word* first, int64_t plane_size, const auto& transform) {
  Vec earlier[Tile::kPlanes];
  if constexpr (kPerWord<T> == 2) {
    transform(0, [&](int r, int c, Vec v) GAZEOPS_LAMBDA { earlier[Tile::plane(r, c)] = v; });
  }
  transform(kPerWord<T> - 1, [&](int r, int c, Vec v) GAZEOPS_LAMBDA {
    const auto part = [&](int h) GAZEOPS_LAMBDA { return h < kPerWord<T> - 1 ? earlier[Tile::plane(r, c)] : v; };
    put(first + Tile::plane(r, c) * plane_size, Zip ? zipped<T>(part) : joined<T>(part));
  });
}

// Forward, or the input's gradient: the same with the window flipped and the channels' roles swapped.
// Its unit of work is a step of kRows tiles by a group of kChannelStep of the result's channels.
template <typename T, typename Tile>
class Pass {
 public:
  Pass(const Map<T>& source, const Filter& filter, bool backward, const Output<T>& out)
      : source_(source), filter_(filter), out_(out), backward_(backward) {}

  void run() const {
    // Transformed weights are large. If few tiles use them, they are better made by the thread that does, provided
    // that there is a group of them for each thread. Both ways give the same bits.
    const bool few_tiles = steps_ <= kFewSteps && steps_ * kRows < out_.map.channels;
    if (few_tiles && groups_ >= torch::stable::get_num_threads()) return share_tiles();
    share_weights();
  }

 private:
  static constexpr int kPlanes = Tile::kPlanes, kPanels = kChannelStep / kPanel;
  static constexpr int64_t kFewSteps = 20;

  // All the tiles are transformed first. Then each task transforms one group's weights for itself.
  void share_tiles() const {
    const int64_t rows = steps_ * kRows;
    const Buffer inputs(kPlanes * input_plane(rows));
    for_each_task(steps_, kRows * kPlanes * depth_, 0, [&](int64_t step, float*) {
      transform_tiles({step * kRows, kRows}, inputs.data + step * kRows * slice_, rows);
    });
    const Plan plan({.units = steps_, .most = steps_, .extra = 3}, {.units = groups_, .most = 1});
    const int64_t sums_size = kPlanes * sum_plane(plan.most_rows() * kRows);
    for_each_task(plan.tasks(), kHeavy, sums_size + group_size_, [&](int64_t task, float* sums) {
      Word* weights = reinterpret_cast<Word*>(sums + sums_size);
      const Range tiles = plan.rows(task) * kRows;
      const int64_t group = plan.columns(task).first;
      transform_weights(group, {0, depth_}, weights);
      multiply_planes(inputs.data + tiles.first * slice_, rows, tiles.count, weights, sums);
      transform_back(sums, tiles, group);
    });
  }

  // All the weights are transformed first. Then each task transforms one block of tiles for itself.
  void share_weights() const {
    const Buffer weights(groups_ * group_size_);
    for_each_task(groups_ * depth_ / kLanes, kPlanes * kLanes * kChannelStep, 0, [&](int64_t task, float*) {
      const int64_t group = task * kLanes / depth_;
      transform_weights(group, {task * kLanes % depth_, kLanes}, weights.data + group * group_size_);
    });
    // Small blocks stay in the second-level cache. If the weights cannot, larger blocks fetch them less often.
    const int64_t most_steps = groups_ * group_size_ <= 100 << 10 ? 4 : 12;
    const Plan plan({.units = steps_, .most = most_steps, .extra = 1},
                    {.units = groups_, .most = groups_, .extra = 0.5});
    const int64_t rows = plan.most_rows() * kRows, sums_size = kPlanes * sum_plane(rows);
    for_each_task(plan.tasks(), kHeavy, sums_size + kPlanes * input_plane(rows), [&](int64_t task, float* sums) {
      Word* inputs = reinterpret_cast<Word*>(sums + sums_size);
      const Range tiles = plan.rows(task) * kRows, groups = plan.columns(task);
      transform_tiles(tiles, inputs, tiles.count);
      for (int64_t group = groups.first; group < groups.end(); ++group) {
        multiply_planes(inputs, tiles.count, tiles.count, weights.data + group * group_size_, sums);
        transform_back(sums, tiles, group);
      }
    });
  }

  int64_t input_plane(int64_t rows) const { return rows * depth_ + kSkew; }
  static int64_t sum_plane(int64_t rows) { return rows * kChannelStep + kSkew; }

  // Fills rows of [plane][slice][rows][word].
  GAZEOPS_STAGE void transform_tiles(Range tiles, Word* inputs, int64_t rows) const {
    const int64_t depth = depth_, slice = slice_, plane_size = input_plane(rows);
    Cursor at = grid_.at(tiles.first);
    for (int64_t i = 0; i < tiles.count; ++i, at.advance()) {
      Patch<T, Tile, 1> patch;
      patch.aim(source_, grid_, at);
      for (int64_t d = 0; d < depth; d += kLanes) {
        const int64_t word = d & (slice - 1);
        put_planes<T, Tile, false>(inputs + (d - word) * rows + i * slice + word, plane_size,
                                   [&](int h, const auto& put) { patch.transform(d * kPerWord<T> + h * kLanes, put); });
      }
    }
  }

  // Fills these words of a group's [panel][plane][depth][kPanel].
  GAZEOPS_STAGE void transform_weights(int64_t group, Range words, Word* weights) const {
    constexpr int kSquare = kLanes * kPerWord<T>;
    const Filter filter = filter_;
    const int64_t plane_size = weight_plane_;
    for_each_square(backward_, words, kChannelStep, [&](int64_t d, int64_t i) {
      Vec taps[9 * kSquare];  // by the channel that is summed over
#pragma GCC unroll 1
      for (int k = 0; k < kSquare; k += kLanes) {
        // Backward flips the window.
        read_square(filter, 9, backward_, d * kPerWord<T> + k, group * kChannelStep + i,
                    taps + (backward_ ? 8 * kSquare : 0) + k, backward_ ? -kSquare : kSquare);
      }
      Word* first = weights + i / kPanel * kPlanes * plane_size + d * kPanel + i % kPanel;
#pragma GCC unroll 1
      for (int k = 0; k < kLanes; ++k) {
        put_planes<T, Tile, true>(first + k * kPanel, plane_size, [&](int h, const auto& put) {
          Tile::weights_to_planes([&](int r, int c) { return taps[(3 * r + c) * kSquare + k * kPerWord<T> + h]; }, put);
        });
      }
    });
  }

  // Fills sums [plane][count][kChannelStep] from `count` of the inputs' rows.
  void multiply_planes(const Word* inputs, int64_t rows, int64_t count, const Word* weights, float* sums) const {
    const int64_t step = ceil_div(kPanel * sizeof(Word), count / kRows);  // so that one slice fetches the next
    for (int plane = 0; plane < kPlanes; ++plane) {
      for (int64_t d = 0; d < depth_; d += slice_) {
        for (int p = 0; p < kPanels; ++p) {
          const Word* panel = weights + (p * kPlanes + plane) * weight_plane_ + d * kPanel;
          Stream next_slice(panel + slice_ * kPanel, step);
          multiply<T, 1, kRows>(count, inputs + plane * input_plane(rows) + d * rows, slice_, panel, slice_,
                                sums + plane * sum_plane(count) + p * kPanel, kChannelStep, d > 0, next_slice);
        }
      }
    }
  }

  GAZEOPS_STAGE void transform_back(const float* sums, Range tiles, int64_t group) const {
    const Output<T> out = out_;
    const int64_t plane_size = sum_plane(tiles.count);
    Cursor at = grid_.at(tiles.first);
    for (int64_t i = 0; i < tiles.count && at.b < out.map.batch; ++i, at.advance()) {
      Vec pixels[Tile::kHeight][Tile::kWidth][kPanels * kVectors];
#pragma GCC unroll 1
      for (int j = 0; j < kPanels * kVectors; ++j) {
        const float* sum = sums + i * kChannelStep + j * kLanes;
        Tile::planes_to_outputs([&](int r, int c) { return load(sum + Tile::plane(r, c) * plane_size); },
                                [&](int r, int c, Vec v) { pixels[r][c][j] = v; });
      }
      const int64_t step = grid_.dilation, top = grid_.top(at), left = grid_.left(at);
      const int64_t height = grid_.down.inside(top), width = grid_.across.inside(left);
#pragma GCC unroll 1
      for (int r = 0; r < height; ++r) {
#pragma GCC unroll 1
        for (int c = 0; c < width; ++c) {
          const int64_t offset = out.map.offset(at.b, top + r * step, left + c * step);
          prefetch(out, offset + 2 * Tile::kWidth * out.map.channels + group * kChannelStep, kChannelStep);
#pragma GCC unroll 1
          for (int p = 0; p < kPanels; ++p) {
            Vec sums[1][kVectors];
            for_each_sum<1>([&](int, int j) { sums[0][j] = pixels[r][c][p * kVectors + j]; });
            emit(out, &offset, group * kChannelStep + p * kPanel, sums);
          }
        }
      }
    }
  }

  const Map<T> source_;
  const Filter filter_;
  const Output<T> out_;
  const bool backward_;
  const Grid grid_ = Grid::of<Tile>(source_, filter_.dilation);
  const int64_t steps_ = ceil_div(grid_.tiles(), kRows), groups_ = out_.map.channels / kChannelStep;
  const int64_t depth_ = source_.channels / kPerWord<T>;
  const int64_t slice_ = std::gcd(depth_, kPerWord<T> > 1 ? 128 : kFloatSlice);  // words that are summed at a time
  const int64_t weight_plane_ = depth_ * kPanel + kSkew, group_size_ = kPanels * kPlanes * weight_plane_;
};

// For sum_outer_products: the weights' gradient is Gᵀ[Σ over tiles (A grad) ⊙ (Bᵀ d)].
template <typename T, typename Tile>
struct Tiles {
  static constexpr int kPlanes = Tile::kPlanes, kPixels = Tile::kHeight * Tile::kWidth;
  static constexpr int64_t kBlock = 128, kDepth = 64;
  Map<T> grad, x;
  Grid grid;

  int64_t items() const { return grid.tiles(); }
  int64_t columns() const { return x.channels; }

  // Where an item's pixels that earlier items have not read begin, in `grad` and in `x`.
  std::pair<int64_t, int64_t> offsets(int64_t item) const {
    const Cursor at = grid.at(item);
    const int64_t bottom = grid.top(at) + Tile::kHeight * grid.dilation, left = grid.left(at);
    return {grad.offset(at.b, bottom - grid.dilation, left), x.offset(at.b, bottom, left)};
  }

  void pack(Range items, const Panels& grads, const Panels& inputs) const {
    pack_map<0>(grad, items, grads);
    pack_map<1>(x, items, inputs);
  }

  template <int Border>
  GAZEOPS_STAGE void pack_map(const Map<T> map, Range items, const Panels to) const {
    Cursor at = grid.at(items.first);
    for (int64_t d = 0; d * kPerWord<T> < items.count; ++d) {
      Patch<T, Tile, Border> patches[kPerWord<T>];
      for (int h = 0; h < kPerWord<T>; ++h, at.advance()) {
        patches[h].aim(map, grid, at, d * kPerWord<T> + h < items.count);
      }
      for (int64_t i = 0; i < to.columns.count; i += kLanes) {
        put_planes<T, Tile, true>(to.at(0, d, i), to.plane_size,
                                  [&](int h, const auto& put) { patches[h].transform(to.columns.first + i, put); });
      }
    }
  }

  GAZEOPS_STAGE void finish(const float* sums, int64_t plane_size, const Filter filter, float* row, Range ins) const {
    for (int64_t i = 0; i < ins.count; i += kLanes) {
      Vec taps[9];
      Tile::planes_to_weights([&](int r, int c) { return load(sums + Tile::plane(r, c) * plane_size + i); },
                              [&](int r, int c, Vec v) { taps[3 * r + c] = v; });
      write_taps(filter, 9, row, ins.first + i, [&](int tap) { return taps[tap]; });
    }
  }
};

}  // namespace

template <typename T, int Height, int Width>
void Winograd<T, Height, Width>::forward(const Map<T>& x, const Filter& filter, const Output<T>& out) {
  Pass<T, Tile<Height, Width>>(x, filter, false, out).run();
}

template <typename T, int Height, int Width>
void Winograd<T, Height, Width>::input_gradient(const Map<T>& grad, const Filter& filter, const Output<T>& out) {
  Pass<T, Tile<Height, Width>>(grad, filter, true, out).run();
}

template <typename T, int Height, int Width>
void Winograd<T, Height, Width>::weight_gradient(const Map<T>& grad, const Map<T>& x, const Filter& out) {
  using Shape = Tile<Height, Width>;
  sum_outer_products<T>(Tiles<T, Shape>{grad, x, Grid::of<Shape>(x, out.dilation)}, out);
}

template struct Winograd<float, 2, 4>;
#ifdef __AVX512F__
template struct Winograd<BFloat16, 2, 2>;
#endif

}  // namespace gazeops::cpu::conv
