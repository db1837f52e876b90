// Attention backward on lines that fit a block. With P = exp(scores - lse) and delta = sum(grad * out): dv = Pᵀ·grad,
// dS = P * (grad·vᵀ - delta), dk = scale * dSᵀ·q and dq = scale * dS·k.
//
// A warp takes 16 keys against all queries, so Pᵀ and dSᵀ reach the products for dv and dk in its registers. dS then
// changes hands in shared memory, and the warp finishes dq of 16 queries. Nothing is computed twice or added atomically.
#pragma once

#include "attention/pass.cuh"

namespace gazeops::cuda::attention {

struct alignas(8) Statistics {
  float lse, delta;
};

// A line's `Statistics` in shared memory.
template <typename T>
struct Queries {
  const Pass& o;
  uint32_t words;

  __device__ __forceinline__ Statistics& operator[](int position) const { return ptx::shared<Statistics>(words + 8 * position); }

  __device__ __forceinline__ const Statistics& above(int block, int element) const {
    return (*this)[kSide * block + column_of(element)];
  }

  // For the thread that has fetched the word. A query that does not exist gets no weights.
  __device__ __forceinline__ void convert(int block) const {
    const int position = kSide * block + lane();
    if (lane() >= kSide) return;
    if (!o.resumes) (*this)[position].lse = std::bit_cast<double>((*this)[position]);
    if (position >= o.length) (*this)[position].lse = INFINITY;
  }

  // Pᵀ from the products of a block of keys with a block of queries.
  __device__ __forceinline__ Sums<T> weights(Sums<T> scores, int key_block, int block) const {
    const int keys = o.length - kSide * key_block;
    const float padding[2] = {row_of(0) < keys ? 0.f : -INFINITY, row_of(2) < keys ? 0.f : -INFINITY};
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      scores.at[e] = exponential(fmaf(scores.at[e], o.scale, padding[half_of(e)]) - above(block, e).lse);
    }
    return scores;
  }

  // dSᵀ from Pᵀ and v·gradᵀ.
  __device__ __forceinline__ Operand<T> score_gradients(const Operand<T>& weights, Sums<T> products, int block) const {
#pragma unroll
    for (int e = 0; e < 8; ++e) products.at[e] = weights[e] * (products.at[e] - above(block, e).delta);
    return products.rounded();
  }
};

// delta of the warp's own queries, as the diagonal of a product like v·gradᵀ. It then rounds as that does, and the two
// cancel exactly where one key has all the weight.
template <typename T>
struct Delta {
  float sums[4] = {};

  __device__ __forceinline__ void add(const Operand<T>& out, const Operand<T>& grad_transposed) {
    const uint32_t upper[4] = {out.words[0], 0, out.words[2], 0}, lower[4] = {0, out.words[1], 0, out.words[3]};
    ptx::multiply<T>(sums, upper, grad_transposed.words);
    ptx::multiply<T>(sums, lower, grad_transposed.words + 2);
  }

  __device__ __forceinline__ void publish(const Queries<T>& queries, const Tokens& tokens) const {
    const Pass& o = queries.o;
    if (row_of(0) / 2 != lane() % 4) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = row_of(2 * h), position = tokens.position(row);
      queries[position].delta = position % 2 ? sums[2 * h + 1] : sums[2 * h];
      if (o.columns && row < tokens.count) o.statistics[o.pixel(tokens, row)] = std::bit_cast<double>(queries[position]);
    }
  }
};

// The squares of dSᵀ that the warp with this block of queries reads, one for each block of keys.
template <typename T, int Blocks>
__device__ __forceinline__ Panel<T> inbox(uint32_t start, int block) {
  return {start + block * Blocks * kSquareBytes};
}

template <typename T, int Blocks>
using BackwardRing = Ring<T, Blocks, 3>;  // v, grad, and the result

// For up to eight blocks and v of any width: Pᵀ and v·gradᵀ stay in registers while the slices stream past.
template <typename T, int Blocks>
__global__ void __launch_bounds__(Blocks * kWarp, Blocks < 8 ? 16 / Blocks : 1) backward(const __grid_constant__ Pass o) {
  static_assert(Blocks * kSquareBytes <= 2 * Slice<T>::kBlockBytes, "dS takes the place of v's and grad's slices");
  const auto fetch = [&](const BackwardRing<T, Blocks>& into, const Tokens& tokens, int slice) {
    into.slice(1).fetch(warp(), o.grad, tokens, slice * kSlice);
    into.slice(2).fetch(warp(), o.earlier, tokens, slice * kSlice);
    if (slice == 0) o.fetch_words(into.words(), o.resumes ? o.statistics : o.lse, tokens);
  };
  BackwardRing<T, Blocks> ring{o};
  ring.fill(fetch);
  for (unsigned index = blockIdx.x; index < o.count; index += gridDim.x) {
    ring.arrive();
    Queries<T>{o, ring.words()}.convert(warp());
    ring.meet(fetch, index, 0);

    Operand<T> weights[Blocks];
    {
      Sums<T> scores[Blocks];
#pragma unroll 1
      for (int panel = 0; panel < o.panels; ++panel) {
        const Operand<T> k = ring.k().left(warp(), panel);
#pragma unroll
        for (int j = 0; j < Blocks; ++j) scores[j].add(k, ring.q().right_transposed(j, panel));
      }
#pragma unroll
      for (int j = 0; j < Blocks; ++j) {
        Sums<T> found = Queries<T>{o, ring.words()}.weights(scores[j], warp(), j);
        if (o.columns && j == warp()) {
#pragma unroll
          for (int e = 0; e < 8; ++e) found.at[e] = row_of(e) == column_of(e) ? 0.f : found.at[e];
        }
        weights[j] = found.rounded();
      }
    }

    Sums<T> products[Blocks];
    Delta<T> delta;
    for (int slice = 0;;) {
      const Slice<T> v = ring.slice(0), grad = ring.slice(1), result = ring.slice(2);
#pragma unroll 1
      for (int panel = 0; panel < kPanels && slice * kSlice + panel * kSide < o.v.width; ++panel) {
        Sums<T> dv;
        if (const Operand<T> earlier = result.left(warp(), panel); o.resumes) {
          dv = Sums<T>::of(earlier);
        } else {
          delta.add(earlier, grad.right_transposed(warp(), panel));
        }
        const Operand<T> values = v.left(warp(), panel);
#pragma unroll
        for (int j = 0; j < Blocks; ++j) {
          dv.add(weights[j], grad.right(j, panel));
          products[j].add(values, grad.right_transposed(j, panel));
        }
        result.put(warp(), panel, dv.rounded());
      }
      result.write(warp(), o.result, o.tokens(index), slice * kSlice);
      if (++slice == o.slices) break;
      ring.arrive();
      ring.meet(fetch, index, slice);
    }

    const Tokens tokens = o.tokens(index);
    const Queries<T> queries{o, ring.words()};
    if (!o.resumes) delta.publish(queries, tokens);
    __syncthreads();
    Operand<T> for_dk[Blocks], for_dq[Blocks], earlier_dq = {}, earlier_dk = {};
#pragma unroll
    for (int j = 0; j < Blocks; ++j) {
      for_dk[j] = queries.score_gradients(weights[j], products[j], j);
      inbox<T, Blocks>(ring.slice(0).start, j).put(warp(), 0, for_dk[j]);
    }
    const auto read_ahead = [&](int panel) {
      if (o.resumes) earlier_dq = read_square<T>(o.earlier_dq, tokens, panel), earlier_dk = read_square<T>(o.earlier_dk, tokens, panel);
    };
    read_ahead(0);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < Blocks; ++j) for_dq[j] = inbox<T, Blocks>(ring.slice(0).start, warp()).left_transposed(j, 0);
    const Panel<T> outbox = {ring.slice(2).at(warp(), 0, 0)};
#pragma unroll 1
    for (int panel = 0; panel < o.panels; ++panel) {
      Sums<T> dq, dk;
#pragma unroll
      for (int j = 0; j < Blocks; ++j) dk.add(for_dk[j], ring.q().right(j, panel)), dq.add(for_dq[j], ring.k().right(j, panel));
#pragma unroll
      for (int e = 0; e < 8; ++e) dq.at[e] = dq.at[e] * o.scale + earlier_dq[e], dk.at[e] = dk.at[e] * o.scale + earlier_dk[e];
      if (panel + 1 < o.panels) read_ahead(panel + 1);
      outbox.put(0, 0, dq.rounded()), outbox.put(1, 0, dk.rounded());
      outbox.write(0, o.dq, tokens, kSide * panel), outbox.write(1, o.dk, tokens, kSide * panel);
    }
  }
}

}  // namespace gazeops::cuda::attention
