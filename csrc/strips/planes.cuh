// The two loops for small NCHW planes, whose rows do not allow 16-byte accesses. A block takes whole planes as one
// run of packs, and keeps their strips in shared memory.
#pragma once

#include <bit>
#include <numeric>

#include "strips/terms.cuh"

namespace gazeops::cuda {
namespace {

constexpr int kPlaneThreads = 256, kPlanePacks = 2;
constexpr int kSide = 64, kStripElements = 512;  // the longest side, and the most that a block has of one strip

// Divides numbers under 2^12 by one up to kSide.
struct Divisor {
  unsigned factor;
  explicit Divisor(unsigned by) : factor(ceil_div(1 << 19, by)) {}
  __device__ __forceinline__ unsigned into(unsigned n) const { return n * factor >> 19; }
};

struct Planes {
  int64_t blocks;
  int shift;  // a block has 2^shift planes
  Divisor width, height;
};

// Nothing if the map is one for the tiles.
template <typename T>
std::optional<Planes> as_planes(const Operands& o) {
  const int64_t side = std::max(o.height, o.width), plane = o.height * o.width;
  if (o.inner > 1 || side > kSide || o.width % Pack<T>::kSize == 0) return {};
  const int64_t most = std::min(kPlaneThreads * kPlanePacks * Pack<T>::kSize / plane, kStripElements / side);
  if (most == 0) return {};
  const int shift = std::bit_width<unsigned>(most) - 1;
  // Each block must have whole packs, the last one too.
  const int64_t unit = std::gcd(o.outer, 1 << shift) * plane;
  if (piece_bytes<T>(unit, {o.maps[0], o.maps[1], o.maps[2], o.out}) < 16) return {};
  return Planes{ceil_div(o.outer, 1 << shift), shift, Divisor(o.width), Divisor(o.height)};
}

// The elements of N strips at one row or column.
template <typename T, int N>
struct alignas(N * sizeof(T)) Entry {
  T values[N];
  __device__ __forceinline__ float operator[](int n) const { return values[n]; }
};

// A block's planes. Elements, rows and columns are counted through all of them.
template <typename T>
struct Group {
  static constexpr int kSize = Pack<T>::kSize;

  const Operands& o;
  const Planes& p;
  const int64_t first;
  const unsigned height, width, planes;

  __device__ __forceinline__ Group(const Operands& operands, const Planes& layout)
      : o(operands),
        p(layout),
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
  template <int N>
  __device__ __forceinline__ void stage(Entry<T, N> (&staged)[2][kStripElements],
                                        const void* const (&strips)[2][N]) const {
    constexpr int kTurns = 2 * kStripElements / kPlaneThreads;
    Entry<T, N> entries[kTurns] = {};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const unsigned length = turn % 2 ? width : height, place = turn / 2 * kPlaneThreads + threadIdx.x;
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const T* strip = static_cast<const T*>(strips[turn % 2][n]);
        if (strip && place < planes * length) entries[turn].values[n] = strip[first * length + place];
      }
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) staged[turn % 2][turn / 2 * kPlaneThreads + threadIdx.x] = entries[turn];
    __syncthreads();
  }
};

template <typename Formula, typename T>
__global__ void __launch_bounds__(kPlaneThreads) spread_planes(const Operands o, const Planes p) {
  const Group<T> g(o, p);
  Pack<T> maps[kPlanePacks][3];
  g.template load_maps<Formula::kMaps>(maps);
  __shared__ Entry<T, 2> strips[2][kStripElements];
  g.stage(strips, {{o.rows, o.row_grad}, {o.cols, o.col_grad}});
#pragma unroll
  for (int k = 0; k < kPlanePacks; ++k) {
    if (!g.has(k)) break;
    float values[g.kSize];
#pragma unroll
    for (int i = 0; i < g.kSize; ++i) {
      const auto row = strips[0][g.row_of(g.element(k) + i)], col = strips[1][g.col_of(g.element(k) + i)];
      values[i] = evaluate<Formula>(maps[k], i, row[0], col[0], o.skip) + row[1] * o.row_scale + col[1] * o.col_scale;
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
  __shared__ Entry<T, 1> strips[2][kStripElements];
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
      const float row = Formula::kStrips ? strips[0][g.row_of(g.element(k) + i)][0] : 0;
      const float col = Formula::kStrips ? strips[1][g.col_of(g.element(k) + i)][0] : 0;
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

}  // namespace
}  // namespace gazeops::cuda
