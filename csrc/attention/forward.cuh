// Attention forward on lines that fit a block. A warp holds the weights of 16 queries for all keys in its registers,
// and the slices of v stream past them.
#pragma once

#include "attention/pass.cuh"

namespace gazeops::cuda::attention {

template <typename T, int Blocks>
using ForwardRing = Ring<T, Blocks, 2>;  // v, and the result

// The softmax of a thread's two rows, as far as it has come.
struct Softmax {
  float top[2] = {-0x1p127f, -0x1p127f};  // finite, so that scores of -inf give no NaN
  float total[2] = {};

  // The weights of `Count` blocks of keys. What came before them is to be multiplied by `decay`.
  template <int First, int Count, typename T, int Blocks>
  __device__ __forceinline__ void add(const Pass& o, const ForwardRing<T, Blocks>& ring, Operand<T>* weights, float (&decay)[2]) {
    Sums<T> scores[Count];
#pragma unroll 1
    for (int panel = 0; panel < o.panels; ++panel) {
      const Operand<T> q = ring.q().left(warp(), panel);
#pragma unroll
      for (int j = 0; j < Count; ++j) scores[j].add(q, ring.k().right_transposed(First + j, panel));
    }
    float most[2] = {top[0], top[1]};
#pragma unroll
    for (int j = 0; j < Count; ++j) {
      const int keys = o.length - kSide * (First + j);
      const bool diagonal = Blocks <= 8 && o.columns && First + j == warp();
#pragma unroll
      for (int e = 0; e < 8; ++e) scores[j].at[e] = __fmul_rn(scores[j].at[e], o.scale);
      if ((First + j >= full_blocks(Blocks) && keys < kSide) || diagonal) {
#pragma unroll
        for (int e = 0; e < 8; ++e) {
          if (column_of(e) >= keys || (diagonal && column_of(e) == row_of(e))) scores[j].at[e] = -INFINITY;
        }
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) most[half_of(e)] = fmaxf(most[half_of(e)], scores[j].at[e]);
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // A row of a square lies in four neighbouring lanes.
#pragma unroll
      for (int bit = 1; bit < 4; bit *= 2) most[h] = fmaxf(most[h], __shfl_xor_sync(kAllLanes, most[h], bit));
      decay[h] = exponential(top[h] - most[h]);
      top[h] = most[h], total[h] *= decay[h];
    }
    // A product with ones adds the weights up as they are rounded, and in one instruction for eight.
    const uint32_t two_ones = std::is_same_v<T, BFloat16> ? 0x3f803f80 : 0x3c003c00, ones[2] = {two_ones, two_ones};
    float sums[4] = {};
#pragma unroll
    for (int j = 0; j < Count; ++j) {
#pragma unroll
      for (int e = 0; e < 8; ++e) scores[j].at[e] = exponential(scores[j].at[e] - top[half_of(e)]);
      weights[First + j] = scores[j].rounded();
      ptx::multiply<T>(sums, weights[First + j].words, ones);
    }
    total[0] += sums[0], total[1] += sums[2];
  }
};

template <typename T, int Blocks>
__global__ void __launch_bounds__(Blocks * kWarp, 16 / Blocks) forward(const __grid_constant__ Pass o) {
  // The scores of more than eight blocks would not fit the registers at once.
  constexpr int kFirst = Blocks > 8 ? (Blocks + 1) / 2 : Blocks;
  const auto fetch = [&](const ForwardRing<T, Blocks>& into, const Tokens& tokens, int slice) {
    if (!o.resumes) return;
    into.slice(1).fetch(warp(), o.earlier, tokens, slice * kSlice);
    if (slice == 0) o.fetch_words(into.words(), o.lse, tokens);
  };
  ForwardRing<T, Blocks> ring{o};
  ring.fill(fetch);
  for (unsigned index = blockIdx.x; index < o.count; index += gridDim.x) {
    ring.arrive();
    ring.meet(fetch, index, 0);
    const Tokens tokens = o.tokens(index);

    // The columns' result acts as one more key: its score is its log-sum-exp, and its value is its output.
    Softmax softmax;
    float share[2] = {}, decay[2];
    if (o.resumes) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const double lse = ptx::shared<double>(ring.words() + 8 * tokens.position(row_of(2 * h)));
        if (lse == -INFINITY) continue;
        softmax.top[h] = lse, share[h] = exponential(lse - softmax.top[h]);
        softmax.total[h] = share[h];
      }
    }
    Operand<T> weights[Blocks];
    softmax.add<0, kFirst>(o, ring, weights, decay);
    share[0] *= decay[0], share[1] *= decay[1];
    if constexpr (kFirst < Blocks) softmax.add<kFirst, Blocks - kFirst>(o, ring, weights, decay);
    const float inverse[2] = {__fdividef(1.f, softmax.total[0]), __fdividef(1.f, softmax.total[1])};
    if (const int h = lane() % 2; lane() % 4 < 2 && row_of(2 * h) < tokens.count) {
      const double top = h ? softmax.top[1] : softmax.top[0];
      o.lse[o.pixel(tokens, row_of(2 * h))] = top + logf(h ? softmax.total[1] : softmax.total[0]);
    }

    for (int slice = 0;;) {
      const Slice<T> v = ring.slice(0), result = ring.slice(1);
      // Two panels at a time, since one chain of sums would leave the tensor cores waiting.
#pragma unroll 1
      for (int first = 0; first < kPanels && slice * kSlice + first * kSide < o.v.width; first += 2) {
        Sums<T> sums[2];
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          if (o.resumes) sums[p] = Sums<T>::of(result.left(warp(), first + p)).scale_rows(share);
        }
#pragma unroll
        for (int j = 0; j < Blocks; ++j) {
#pragma unroll
          for (int p = 0; p < 2; ++p) (j == kFirst ? sums[p].scale_rows(decay) : sums[p]).add(weights[j], v.right(j, first + p));
        }
#pragma unroll
        for (int p = 0; p < 2; ++p) result.put(warp(), first + p, sums[p].scale_rows(inverse).rounded());
      }
      result.write(warp(), o.result, tokens, slice * kSlice);
      if (++slice == o.slices) break;
      ring.arrive();
      ring.meet(fetch, index, slice);
    }
  }
}

}  // namespace gazeops::cuda::attention
