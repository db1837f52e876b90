// The two loops for any map. A warp takes a tile of a map and walks down it, with its columns'
// operands and sums in registers. Packs run along the channels for channels_last, else along a row.
#pragma once

#include <bit>

#include "strips/terms.cuh"

namespace gazeops::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTeam = 8;    // the most warps that add up their columns' sums in shared memory
constexpr int kSteps = 32;  // the most steps down a tile, so that long sums stay accurate
// Packs of each map that a thread has in flight: from several columns for channels_last, else from several rows.
// Maps that allow 16-byte accesses get "wide" kernels of their own, which have the registers for more.
constexpr int slots(bool wide) { return wide ? 4 : 2; }

struct Tiling {
  int length, bytes;  // of the runs that packs lie along, and of one access to them
  int lanes;          // threads side by side along a run; the rest of the warp takes the following runs
  int band;           // rows in a tile
  unsigned team;      // neighbouring warps of a block whose tiles lie one below the other
  unsigned chunks, spans, stacks;  // teams along a run, across the columns (channels_last), and down
  unsigned tiles;
};

template <typename T>
Tiling tile(const Operands& o, const Tensor& on, bool sums) {
  STD_TORCH_CHECK(std::max({o.height, o.width, o.inner}) <= 1 << 30, "a map's side must be at most 2^30");
  const bool channels_last = o.inner > 1;
  const int length = channels_last ? o.inner : o.width;
  const int bytes = std::min(
      piece_bytes<T>(length, {o.maps[0], o.maps[1], o.maps[2], o.cols, o.col_grad, o.out}),
      channels_last ? piece_bytes<T>(length, {o.rows, o.row_grad, o.row_out, o.col_out}) : 16);
  const int packs = kWarp * slots(bytes == 16);
  // Eight packs are one cache line of a pixel. Sums take fewer if a warp then spans the map, which saves a launch:
  // down to a sector or, where only one map is read, half of one.
  int lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(length, Pack<T>::kSize)), channels_last ? 8 : kWarp);
  if (sums && channels_last && (o.maps[1] ? 2 : 1) * o.width <= packs) {
    lanes = std::min<int>(lanes, std::bit_floor<unsigned>(packs / o.width));
  }
  const int64_t across = packs / lanes, chunks = ceil_div(length, lanes * Pack<T>::kSize);
  const int64_t spans = channels_last ? ceil_div(o.width, across) : 1, columns = o.outer * chunks * spans;
  const int64_t step = channels_last ? 1 : across, height = ceil_div(o.height, step);
  const int64_t processors = multiprocessors(on);
  int64_t team = 1, stacks = ceil_div(24 * processors, columns);
  if (sums) {
    // A second stack costs a launch to add up the first, so it has to bring idle multiprocessors enough work.
    team = std::min<int64_t>({ceil_div(16 * processors, columns), height, kTeam});
    stacks = std::max<int64_t>(std::min(processors / columns, height / (4 * kTeam)), 1);
  }
  const int64_t steps = std::min<int64_t>(ceil_div(height, stacks * team), kSteps), bands = ceil_div(height, steps);
  stacks = ceil_div(bands, team), team = ceil_div(bands, stacks);
  const int64_t tiles = columns * stacks * team;
  STD_TORCH_CHECK(tiles <= INT32_MAX, "the tensor is too large for one CUDA grid");
  return {length,           bytes,           lanes,            int(steps * step), unsigned(team),
          unsigned(chunks), unsigned(spans), unsigned(stacks), unsigned(tiles)};
}

// One thread's place in its warp's tile. `y` is the first row of a step down the tile, and `k` a slot.
template <typename T, bool ChannelsLast, bool Wide>
struct Walker {
  static constexpr int kSize = Pack<T>::kSize, kSlots = slots(Wide), kColumns = ChannelsLast ? kSlots : 1;

  const Operands& o;
  const int lane, run, runs;  // the thread's place along a run; its run among those of the warp
  const unsigned member, team, chunk, span, stack;
  const int64_t outer;
  const int top, bottom;
  const Share<T> share;

  __device__ __forceinline__ Walker(const Operands& operands, const Tiling& t)
      : o(operands),
        lane(threadIdx.x & (t.lanes - 1)),
        run(threadIdx.x % kWarp / t.lanes),
        runs(kWarp / t.lanes),
        member(warp_index() % t.team),
        team(warp_index() / t.team),
        chunk(team % t.chunks),
        span(team / t.chunks % t.spans),
        stack(team / t.chunks / t.spans % t.stacks),
        outer(team / t.chunks / t.spans / t.stacks),
        top((stack * t.team + member) * t.band),
        bottom(min(top + t.band, int(o.height))),
        share(t.length, Wide ? 16 : t.bytes, t.lanes, chunk, lane) {}

  __device__ __forceinline__ int step() const { return ChannelsLast ? 1 : runs * kSlots; }
  __device__ __forceinline__ int x_of(int k) const { return ChannelsLast ? (span * kSlots + k) * runs + run : 0; }
  __device__ __forceinline__ int y_of(int y, int k) const { return ChannelsLast ? y : y + k * runs + run; }
  __device__ __forceinline__ bool inside(int y, int k) const { return x_of(k) < o.width && y_of(y, k) < bottom; }
  __device__ __forceinline__ bool warp_is_past(int y, int k) const { return !ChannelsLast && y + k * runs >= bottom; }
  __device__ __forceinline__ int64_t inner() const { return ChannelsLast ? o.inner : 1; }

  __device__ __forceinline__ int64_t map_offset(int y, int k) const {
    return ((outer * o.height + y_of(y, k)) * o.width + x_of(k)) * inner();
  }

  template <int Maps>
  __device__ __forceinline__ void load_maps(Pack<T> (&maps)[kSlots][3], int y) const {
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
#pragma unroll
      for (int m = 0; m < Maps; ++m) {
        maps[k][m] = share.load(static_cast<const T*>(o.maps[m]) + map_offset(y, k), inside(y, k));
      }
    }
  }

  // A column strip's elements above the slots; zeros if there is no such strip.
  struct Columns {
    Pack<T> packs[kColumns];
    __device__ __forceinline__ float at(int k, int i) const { return packs[k % kColumns][i]; }
  };

  __device__ __forceinline__ Columns load_columns(const void* cols) const {
    Columns found;
#pragma unroll
    for (int k = 0; k < kColumns; ++k) {
      const int64_t offset = (outer * o.width + x_of(k)) * inner();
      found.packs[k] = share.load(static_cast<const T*>(cols) + offset, cols && x_of(k) < o.width);
    }
    return found;
  }

  // A row strip's elements beside the slots.
  struct Rows {
    Pack<T> pack;
    float values[kSlots];
    __device__ __forceinline__ float at(int k, int i) const { return ChannelsLast ? pack[i] : values[k]; }
  };

  __device__ __forceinline__ Rows load_rows(const void* rows, int y) const {
    Rows found = {};
    const T* strip = static_cast<const T*>(rows) + outer * o.height * inner();
    if constexpr (ChannelsLast) {
      found.pack = share.load(strip + y * o.inner, rows && y < bottom);
    } else {
#pragma unroll
      for (int k = 0; k < kSlots; ++k) {
        if (rows && inside(y, k)) found.values[k] = strip[y_of(y, k)];
      }
    }
    return found;
  }
};

template <typename Formula, typename T, bool ChannelsLast, bool Wide>
__global__ void __launch_bounds__(kThreads) spread_tiles(const Operands o, const Tiling t) {
  if (warp_index() >= t.tiles) return;
  const Walker<T, ChannelsLast, Wide> w(o, t);
  const auto cols = w.load_columns(Formula::kStrips ? o.cols : nullptr), col_grad = w.load_columns(o.col_grad);
#pragma unroll 1
  for (int y = w.top; y < w.bottom; y += w.step()) {
    Pack<T> maps[w.kSlots][3];
    w.template load_maps<Formula::kMaps>(maps, y);
    const auto rows = w.load_rows(Formula::kStrips ? o.rows : nullptr, y), row_grad = w.load_rows(o.row_grad, y);
#pragma unroll
    for (int k = 0; k < w.kSlots; ++k) {
      if (!w.inside(y, k)) break;
      float values[w.kSize];
#pragma unroll
      for (int i = 0; i < w.kSize; ++i) {
        values[i] = evaluate<Formula>(maps[k], i, rows.at(k, i), cols.at(k, i), o.skip) +
                    row_grad.at(k, i) * o.row_scale + col_grad.at(k, i) * o.col_scale;
      }
      w.share.store(static_cast<T*>(o.out) + w.map_offset(y, k), values);
    }
  }
}

template <typename Formula, typename T, bool ChannelsLast, bool Wide>
__global__ void __launch_bounds__(kTeam * kWarp, ChannelsLast ? 1 : 2)
    reduce_tiles(const Operands o, const Tiling t, const Sums row_out, const Sums col_out) {
  if (warp_index() >= t.tiles) return;
  const Walker<T, ChannelsLast, Wide> w(o, t);
  const auto cols = w.load_columns(Formula::kStrips ? o.cols : nullptr);
  T* const row_strip = row_out.strip_of<T>(w.outer);
  float col_sums[w.kColumns][w.kSize] = {};
  struct Step {
    Pack<T> maps[slots(Wide)][3];
    typename Walker<T, ChannelsLast, Wide>::Rows rows;
  };
  const auto load = [&](int y) {
    Step step;
    w.template load_maps<Formula::kMaps>(step.maps, y);
    step.rows = w.load_rows(Formula::kStrips ? o.rows : nullptr, y);
    return step;
  };
  // In channels_last few warps fit a multiprocessor, so each loads a step ahead.
  Step ahead;
  if (ChannelsLast) ahead = load(w.top);
#pragma unroll 1
  for (int y = w.top; y < w.bottom; y += w.step()) {
    const Step now = ChannelsLast ? ahead : load(y);
    if (ChannelsLast) ahead = load(y + 1);
    float row_sums[ChannelsLast ? w.kSize : w.kSlots] = {};
#pragma unroll
    for (int k = 0; k < w.kSlots; ++k) {
      if (w.warp_is_past(y, k)) break;
#pragma unroll
      for (int i = 0; i < w.kSize; ++i) {
        const auto terms = evaluate<Formula>(now.maps[k], i, now.rows.at(k, i), cols.at(k, i));
        row_sums[ChannelsLast ? i : k] += terms.row;
        col_sums[k % w.kColumns][i] += terms.col;
      }
    }
    if constexpr (ChannelsLast) {
      sum_over_lanes(row_sums, t.lanes, kWarp);
      if (w.run == 0) row_out.put(w.share, w.outer, w.span, y * o.inner, row_sums);
    } else {
      sum_over_lanes(row_sums, 1, t.lanes);
#pragma unroll
      for (int k = 0; k < w.kSlots; ++k) {
        if (w.lane == 0 && w.inside(y, k)) row_out.put(row_strip, w.outer, w.chunk, w.y_of(y, k), row_sums[k]);
      }
    }
  }

  __shared__ float shared[kTeam][w.kColumns][w.kSize][kWarp];
  const unsigned warp = threadIdx.x / kWarp, thread = threadIdx.x % kWarp;
  if (!ChannelsLast) sum_over_lanes(col_sums[0], t.lanes, kWarp);
#pragma unroll
  for (int k = 0; k < w.kColumns; ++k) {
#pragma unroll
    for (int i = 0; i < w.kSize; ++i) shared[warp][k][i][thread] = col_sums[k][i];
  }
  if (t.team > 1) __syncthreads();
#pragma unroll 1
  for (int k = w.member; k < w.kColumns; k += t.team) {
    float sums[w.kSize] = {};
    for (unsigned other = warp - w.member; other < warp - w.member + t.team; ++other) {
#pragma unroll
      for (int i = 0; i < w.kSize; ++i) sums[i] += shared[other][k][i][thread];
    }
    if constexpr (ChannelsLast) {
      if (w.x_of(k) < o.width) col_out.put(w.share, w.outer, w.stack, w.x_of(k) * o.inner, sums);
    } else if (w.run == 0) {
      T* const col_strip = col_out.strip_of<T>(w.outer);
#pragma unroll
      for (int i = 0; i < w.kSize; ++i) {
        if (w.share.index(i) < o.width) col_out.put(col_strip, w.outer, w.stack, w.share.index(i), sums[i]);
      }
    }
  }
}

// A thread for each element of the strips that came in parts adds those up, in a fixed order.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    add_parts(const Sums rows, const Sums cols, const int64_t row_elements, const int64_t elements) {
  int64_t index = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (index >= elements) return;
  const Sums sums = index < row_elements ? rows : cols;
  if (index >= row_elements) index -= row_elements;
  const int64_t outer = index / sums.size, place = index % sums.size;
  const float* first = sums.part_of(outer, 0) + place;
  float total = 0;
#pragma unroll 1
  for (int64_t start = 0; start < sums.parts; start += 8) {
    float parts[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) parts[i] = start + i < sums.parts ? first[(start + i) * sums.size] : 0;
#pragma unroll
    for (const float part : parts) total += part;
  }
  sums.strip_of<T>(outer)[place * sums.channels] = T(total * sums.scale);
}

int variant(const Operands& o, const Tiling& t) { return 2 * (o.inner > 1) + (t.bytes == 16); }

}  // namespace
}  // namespace gazeops::cuda
