// The two loops behind every strip kernel. A warp takes a tile of a map and walks down it, with its columns'
// operands and sums in registers. Packs run along the channels for channels_last, else along a row.
#include <bit>
#include <numeric>

#include "core/pack.cuh"
#include "strips/kernels.h"

namespace gazeops::cuda {
namespace {

using strips::Operands;

constexpr int kThreads = 128;
constexpr int kTeam = 8;    // the most warps that add up their columns' sums in shared memory
constexpr int kSteps = 32;  // the most steps down a tile, so that long sums stay accurate
int knob(const char* name, int usual) { const char* v = getenv(name); return v ? atoi(v) : usual; }  // KNOB
// Packs of each map that a thread has in flight: from several columns for channels_last, else from several rows.
// Maps that allow 16-byte accesses get "wide" kernels of their own, which have the registers for more.
constexpr int slots(bool wide) { return wide ? 4 : 2; }

struct Math {
  static __device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
  static __device__ __forceinline__ float sigmoid_of_sum(float a, float b) { return sigmoid(a + b); }
};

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
  // Eight packs are one cache line of a pixel. Sums take fewer, down to a sector, if a warp then spans the map.
  int lanes = std::min<int>(std::bit_ceil<unsigned>(ceil_div(length, Pack<T>::kSize)), channels_last ? 8 : kWarp);
  if (sums && channels_last && knob("SL", 2) * o.width <= packs) lanes = std::min<int>(lanes, std::bit_floor<unsigned>(packs / o.width));
  if (sums && channels_last) lanes = knob("SF", lanes);  // KNOB
  const int64_t across = packs / lanes, chunks = ceil_div(length, lanes * Pack<T>::kSize);
  const int64_t spans = channels_last ? ceil_div(o.width, across) : 1, columns = o.outer * chunks * spans;
  const int64_t step = channels_last ? 1 : across, height = ceil_div(o.height, step);
  const int64_t processors = multiprocessors(on);
  int64_t team = 1, stacks = ceil_div(knob("SW", 24) * processors, columns);
  if (sums) {
    // A second stack costs a launch to add up the first, so it has to bring idle multiprocessors enough work.
    team = std::min<int64_t>({ceil_div(knob("ST", 16) * processors, columns), height, kTeam});
    stacks = std::max<int64_t>(std::min(processors / columns, height / (4 * kTeam)), 1);
    stacks = knob("SS", stacks);  // KNOB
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

template <typename Formula, typename T, typename... Rest>
__device__ __forceinline__ auto evaluate(const Pack<T> (&maps)[3], int i, Rest... rest) {
  float elements[3] = {};
#pragma unroll
  for (int m = 0; m < Formula::kMaps; ++m) elements[m] = maps[m][i];
  return Formula::template at<Math>(elements, rest...);
}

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

// Where the sums of one strip go. With one part, that is the strip itself; else `partial`, which holds
// [outer, parts, size] floats, for add_parts.
struct Sums {
  void* strip;
  float* partial;
  int64_t parts, size;  // size = the strip's length * inner
  float scale;
  unsigned channels;  // of an NCHW map whose strips are to have their channels innermost; else 1

  __device__ __forceinline__ float* part_of(int64_t outer, int64_t part) const {
    return partial + (outer * parts + part) * size;
  }

  template <typename T>
  __device__ __forceinline__ T* strip_of(unsigned outer) const {
    return static_cast<T*>(strip) + outer / channels * size * channels + outer % channels;
  }

  // `own` is strip_of(outer).
  template <typename T>
  __device__ __forceinline__ void put(T* own, int64_t outer, int64_t part, int64_t place, float sum) const {
    if (parts == 1) {
      own[place * channels] = T(sum * scale);
    } else {
      part_of(outer, part)[place] = sum;
    }
  }

  // A pack of the channels at one position.
  template <typename T>
  __device__ __forceinline__ void put(const Share<T>& share, int64_t outer, int64_t part, int64_t place,
                                      float (&sums)[Pack<T>::kSize]) const {
    if (parts > 1) return share.store_floats(part_of(outer, part) + place, sums);
#pragma unroll
    for (float& sum : sums) sum *= scale;
    share.store(static_cast<T*>(strip) + outer * size + place, sums);
  }
};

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

// Small NCHW planes, whose rows are too short for 16-byte accesses. A block takes whole planes as one run of packs,
// and keeps their strips in shared memory.
constexpr int kPlaneThreads = 256, kPlanePacks = 2;
constexpr int kSide = 64, kStripElements = 512;  // the longest side, and the most that a block has of one strip

// Divides numbers under 2^12 by one up to kSide.
struct Divisor {
  unsigned factor;
  explicit Divisor(unsigned by) : factor(ceil_div(1 << 19, by)) {}
  __device__ __forceinline__ unsigned into(unsigned n) const { return n * factor >> 19; }
};

struct Planes {
  unsigned shift;  // a block has 2^shift planes
  Divisor width, height;
};

template <typename T>
std::optional<Planes> as_planes(const Operands& o) {
  const int64_t side = std::max(o.height, o.width), plane = o.height * o.width;
  if (o.inner > 1 || side > kSide || knob("SP", o.width % Pack<T>::kSize != 0) == 0) return {};
  const unsigned most = std::min(kPlaneThreads * kPlanePacks * Pack<T>::kSize / plane, kStripElements / side) >> knob("SG", 0);
  const int64_t count = std::bit_floor(most);
  if (!count || piece_bytes<T>(std::gcd(count, o.outer) * plane, {o.maps[0], o.maps[1], o.maps[2], o.out}) < 16) return {};
  return Planes{unsigned(std::countr_zero<unsigned>(count)), Divisor(o.width), Divisor(o.height)};
}

// A block's planes. Elements, rows and columns are counted through all of them.
template <typename T>
struct Group {
  static constexpr int kSize = Pack<T>::kSize;

  const Operands& o;
  const Planes& p;
  const int64_t first;
  const unsigned height, width, planes;

  __device__ __forceinline__ Group(const Operands& operands, const Planes& planes)
      : o(operands),
        p(planes),
        first(int64_t(blockIdx.x) << p.shift),
        height(o.height),
        width(o.width),
        planes(min(o.outer - first, int64_t(1) << p.shift)) {}

  __device__ __forceinline__ unsigned element(int k) const { return (k * kPlaneThreads + threadIdx.x) * kSize; }
  __device__ __forceinline__ bool has(int k) const { return element(k) < planes * height * width; }
  __device__ __forceinline__ int64_t offset(int k) const { return first * (height * width) + element(k); }
  __device__ __forceinline__ unsigned row_of(unsigned element) const { return p.width.into(element); }

  __device__ __forceinline__ unsigned col_of(unsigned element) const {
    return element - (row_of(element) - p.height.into(row_of(element))) * width;
  }

  __device__ __forceinline__ Share<T> share() const { return Share<T>(kSize, 16, 1, 0, 0); }

  template <int Maps>
  __device__ __forceinline__ void load_maps(Pack<T> (&maps)[kPlanePacks][3]) const {
#pragma unroll
    for (int k = 0; k < kPlanePacks; ++k) {
#pragma unroll
      for (int m = 0; m < Maps; ++m) maps[k][m] = share().load(static_cast<const T*>(o.maps[m]) + offset(k), has(k));
    }
  }

  // Into shared memory; zeros if there is no such strip. All loads come first, so that they overlap.
  template <int Strips>
  __device__ __forceinline__ void stage(T (&staged)[2][kStripElements][Strips], const void* const (&strips)[2][Strips]) const {
    constexpr int kTurns = kStripElements / kPlaneThreads;
    T values[2][kTurns][Strips] = {};
#pragma unroll
    for (int turn = 0; turn < 2 * kTurns * Strips; ++turn) {
      const int side = turn % 2, k = turn / 2 % kTurns, n = turn / 2 / kTurns;
      const unsigned length = side ? width : height, place = k * kPlaneThreads + threadIdx.x;
      const T* strip = static_cast<const T*>(strips[side][n]);
      if (strip && place < planes * length) values[side][k][n] = strip[first * length + place];
    }
#pragma unroll
    for (int turn = 0; turn < 2 * kTurns * Strips; ++turn) {
      const int side = turn % 2, k = turn / 2 % kTurns, n = turn / 2 / kTurns;
      staged[side][k * kPlaneThreads + threadIdx.x][n] = values[side][k][n];
    }
    __syncthreads();
  }
};

template <typename Formula, typename T>
__global__ void __launch_bounds__(kPlaneThreads) spread_planes(const Operands o, const Planes p) {
  const Group<T> g(o, p);
  Pack<T> maps[kPlanePacks][3];
  g.template load_maps<Formula::kMaps>(maps);
  struct alignas(2 * sizeof(T)) Pair {
    T strip, grad;
  };
  __shared__ Pair strips[2][kStripElements];
  g.stage(reinterpret_cast<T(&)[2][kStripElements][2]>(strips), {{o.rows, o.row_grad}, {o.cols, o.col_grad}});
#pragma unroll
  for (int k = 0; k < kPlanePacks; ++k) {
    if (!g.has(k)) break;
    float values[g.kSize];
#pragma unroll
    for (int i = 0; i < g.kSize; ++i) {
      const Pair row = strips[0][g.row_of(g.element(k) + i)], col = strips[1][g.col_of(g.element(k) + i)];
      values[i] = evaluate<Formula>(maps[k], i, float(row.strip), float(col.strip), o.skip) +
                  float(row.grad) * o.row_scale + float(col.grad) * o.col_scale;
    }
    g.share().store(static_cast<T*>(o.out) + g.offset(k), values);
  }
}

// The terms go through shared memory, from where a thread adds up a row or a column.
template <typename Formula, typename T>
__global__ void __launch_bounds__(kPlaneThreads)
    reduce_planes(const Operands o, const Planes p, const Sums row_out, const Sums col_out) {
  const Group<T> g(o, p);
  Pack<T> maps[kPlanePacks][3];
  g.template load_maps<Formula::kMaps>(maps);
  __shared__ T strips[2][kStripElements][1];
  if (Formula::kStrips) g.stage(strips, {{o.rows}, {o.cols}});
  constexpr int kLast = std::is_same_v<Formula, strips::ProductGateGradient>;  // the others' two terms are equal
  __shared__ Pack<float> packed[kLast + 1][kPlaneThreads * kPlanePacks * g.kSize / 4];
  const auto terms = [&](int side) { return reinterpret_cast<float*>(packed[side]); };
#pragma unroll
  for (int k = 0; k < kPlanePacks; ++k) {
    if (!g.has(k)) break;
    float values[2][g.kSize];
#pragma unroll
    for (int i = 0; i < g.kSize; ++i) {
      const float row = Formula::kStrips ? float(strips[0][g.row_of(g.element(k) + i)][0]) : 0;
      const float col = Formula::kStrips ? float(strips[1][g.col_of(g.element(k) + i)][0]) : 0;
      const auto both = evaluate<Formula>(maps[k], i, row, col);
      values[0][i] = both.row, values[1][i] = both.col;
    }
#pragma unroll
    for (int side = 0; side <= kLast; ++side) g.share().store_floats(terms(side) + g.element(k), values[side]);
  }
  __syncthreads();
  // Neighbouring threads take neighbouring planes, for strips that have their channels innermost.
  for (unsigned line = threadIdx.x; line < (g.height + g.width) << p.shift; line += kPlaneThreads) {
    const unsigned plane = line & ((1 << p.shift) - 1), place = line >> p.shift;
    if (plane >= g.planes) continue;
    const bool is_row = place < g.height;
    const unsigned own = is_row ? place : place - g.height, step = is_row ? 1 : g.width;
    const unsigned length = is_row ? g.width : g.height;
    const float* term = terms(is_row ? 0 : kLast) + plane * g.height * g.width + own * (is_row ? g.width : 1);
    float even = 0, odd = 0;
#pragma unroll 4
    for (unsigned n = length / 2; n; --n, term += 2 * step) even += term[0], odd += term[step];
    if (length % 2) even += *term;
    const Sums out = is_row ? row_out : col_out;
    out.strip_of<T>(g.first + plane)[own * out.channels] = T((even + odd) * out.scale);
  }
}

int variant(const Operands& o, const Tiling& t) { return 2 * (o.inner > 1) + (t.bytes == 16); }

template <bool Transposes>
struct Device {
  template <typename Formula>
  static void spread(const Operands& o, const Tensor& out) {
    dispatch(out.scalar_type(), [&]<typename T>(T) {
      if (const auto p = as_planes<T>(o)) {
        return launch(out, spread_planes<Formula, T>, ceil_div(o.outer, 1 << p->shift), kPlaneThreads, o, *p);
      }
      const Tiling t = tile<T>(o, out, false);
      const std::array kernels = {spread_tiles<Formula, T, false, false>, spread_tiles<Formula, T, false, true>,
                                     spread_tiles<Formula, T, true, false>, spread_tiles<Formula, T, true, true>};
      launch(out, kernels[variant(o, t)], ceil_div(t.tiles, kThreads / kWarp), kThreads, o, t);
    });
  }

  template <typename Formula>
  static void reduce(const Operands& o, const Tensor& like) {
    dispatch(like.scalar_type(), [&]<typename T>(T) {
      const Tiling t = tile<T>(o, like, true);
      const unsigned channels = Transposes ? like.size(1) : 1;
      Sums rows = {o.row_out, nullptr, o.inner > 1 ? t.spans : t.chunks, o.height * o.inner, o.row_scale, channels};
      Sums cols = {o.col_out, nullptr, t.stacks, o.width * o.inner, o.col_scale, channels};
      if (const auto p = as_planes<T>(o)) {
        return launch(like, reduce_planes<Formula, T>, ceil_div(o.outer, 1 << p->shift), kPlaneThreads, o, *p, rows, cols);
      }
      const auto unfinished = [&](const Sums& sums) { return sums.parts > 1 ? o.outer * sums.size : 0; };
      const int64_t elements = unfinished(rows) + unfinished(cols), col_floats = unfinished(cols) * cols.parts;
      std::optional<Tensor> memory;
      if (elements) {
        memory = torch::stable::new_empty(like, {col_floats + unfinished(rows) * rows.parts}, ScalarType::Float);
        cols.partial = static_cast<float*>(memory->data_ptr());
        rows.partial = cols.partial + col_floats;
      }
      const std::array kernels = {reduce_tiles<Formula, T, false, false>, reduce_tiles<Formula, T, false, true>,
                                     reduce_tiles<Formula, T, true, false>, reduce_tiles<Formula, T, true, true>};
      const int warps = t.team * ceil_div(kThreads / kWarp, t.team);
      launch(like, kernels[variant(o, t)], ceil_div(t.tiles, warps), warps * kWarp, o, t, rows, cols);
      launch(like, add_parts<T>, ceil_div(elements, kThreads), kThreads, rows, cols, unfinished(rows), elements);
    });
  }
};

// The strip layer's matrix products want their channels innermost.
// Calls kernel(Kernels<...>{}, row_out, col_out) with the outputs' memory described as x's own strips.
template <typename Kernel>
void into_channels_last(const Tensor& x, const Tensor& row_out, const Tensor& col_out, const Kernel& kernel) {
  sizes_of<4>(x, "x");
  if (is_channels_last(x)) return kernel(strips::Kernels<Device<false>>{}, row_out, col_out);
  const auto as_nchw = [](const Tensor& strip, const char* name) {
    const auto sizes = sizes_of<3>(strip, name);
    STD_TORCH_CHECK(is_dense(strip, true), name, " must be dense, with its channels innermost");
    AtenTensorHandle view;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(strip.get(), 3, sizes.data(), dense_strides(sizes, false).data(), 0, &view));
    return Tensor(view);
  };
  kernel(strips::Kernels<Device<true>>{}, as_nchw(row_out, "row_out"), as_nchw(col_out, "col_out"));
}

void pool_channels_last(Tensor x, Tensor row_out, Tensor col_out) {
  into_channels_last(x, row_out, col_out, [&](auto kernels, auto... outputs) { kernels.pool(x, outputs...); });
}

void gate_backward_channels_last(Tensor grad, Tensor x, Tensor rows, Tensor cols, bool product, Tensor row_out,
                                 Tensor col_out) {
  into_channels_last(x, row_out, col_out, [&](auto kernels, auto... outputs) {
    kernels.gate_backward(grad, x, rows, cols, product, outputs...);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CUDA, m) {
  strips::Kernels<Device<false>>::add_to(m);
  m.impl("strip_pool_channels_last", TORCH_BOX(&pool_channels_last));
  m.impl("strip_gate_backward_channels_last", TORCH_BOX(&gate_backward_channels_last));
}

}  // namespace gazeops::cuda
