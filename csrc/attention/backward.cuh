// Attention backward on lines that fit a block. With P = exp(scores - lse) and delta = sum(grad * out): dv = Pᵀ·grad,
// dS = scale * P * (grad·vᵀ - delta), dk = dSᵀ·q and dq = dS·k.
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

  // For the thread that has fetched the word. A query that does not exist gets no weights.
  __device__ __forceinline__ void convert() const {
    const int position = kSide * own_block() + lane();
    if (lane() >= kSide) return;
    if (!o.resumes) (*this)[position].lse = std::bit_cast<double>((*this)[position]);
    if (position >= o.length) (*this)[position].lse = INFINITY;
  }

  // Pᵀ from the products of the warp's keys with a block of queries.
  __device__ __forceinline__ Sums<T> weights(Sums<T> scores, int block) const {
    const int keys = o.length - kSide * own_block();
    const float padding[2] = {row_of(0) < keys ? 0.f : -INFINITY, row_of(2) < keys ? 0.f : -INFINITY};
    const Four four(words, block);
#pragma unroll
    for (int e = 0; e < 8; ++e) scores.at[e] = exponential(fmaf(scores.at[e], o.scale, padding[half_of(e)]) - four[e].lse);
    return scores;
  }

  // dSᵀ from Pᵀ and v·gradᵀ.
  __device__ __forceinline__ Operand<T> score_gradients(const Operand<T>& weights, Sums<T> products, int block) const {
    const Four four(words, block);
#pragma unroll
    for (int e = 0; e < 8; ++e) products.at[e] = weights[e] * (products.at[e] - four[e].delta) * o.scale;
    return products.rounded();
  }

 private:
  // Those of a thread's four columns.
  struct Four {
    struct alignas(16) Two {
      Statistics of[2];
    } pairs[2];

    __device__ __forceinline__ Four(uint32_t words, int block) {
#pragma unroll
      for (int i = 0; i < 2; ++i) pairs[i] = ptx::shared<Two>(words + 8 * (kSide * block + column_of(4 * i)));
    }
    __device__ __forceinline__ const Statistics& operator[](int element) const { return pairs[element / 4].of[element % 2]; }
  };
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

  __device__ __forceinline__ void publish(const Queries<T>& queries, const Line& line) const {
    const Pass& o = queries.o;
    if (row_of(0) / 2 != lane() % 4) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int position = kSide * own_block() + row_of(2 * h);
      queries[position].delta = position % 2 ? sums[2 * h + 1] : sums[2 * h];
      if (o.columns && position < o.length) o.statistics[o.pixel(line, position)] = std::bit_cast<double>(queries[position]);
    }
  }
};

// The squares of dSᵀ that the warp with this block of queries reads, one for each block of keys.
template <typename T, int Blocks>
__device__ __forceinline__ Tile<T> inbox(uint32_t start, int block) {
  return {start + block * Blocks * kSquareBytes, 5};
}

template <typename T, int Blocks>
using BackwardRing = Ring<T, Blocks, 3>;  // v, grad, and the result

// For up to eight blocks and v of any width: Pᵀ and v·gradᵀ stay in registers while the slices stream past.
template <typename T, int Blocks>
__global__ void __launch_bounds__(Blocks * kWarp, Blocks < 8 ? 16 / Blocks : 1) backward(const __grid_constant__ Pass o) {
  static_assert(Blocks * kSquareBytes <= 2 * kSliceBlockBytes, "dS takes the place of v's and grad's slices");
  const auto fetch = [&](const BackwardRing<T, Blocks>& into, const Line& line, int slice) {
    into.slice(1).fetch(own_block(), o.grad, line, slice * kSlice);
    into.slice(2).fetch(own_block(), o.earlier, line, slice * kSlice);
    if (slice == 0) o.fetch_words(into.words(), o.resumes ? o.statistics : o.lse, line);
  };
  BackwardRing<T, Blocks> ring{o};
  ring.fill(fetch);
  for (unsigned index = blockIdx.x; index < o.count; index += gridDim.x) {
    ring.arrive();
    Queries<T>{o, ring.words()}.convert();
    ring.meet(fetch, index, 0);

    Operand<T> weights[Blocks];
    {
      Sums<T> scores[Blocks];
#pragma unroll 1
      for (int panel = 0; kSide * panel < o.q.width; ++panel) {
        const Operand<T> k = ring.k().left(own_block(), panel);
#pragma unroll
        for (int j = 0; j < Blocks; ++j) scores[j].add(k, ring.q().right_transposed(j, panel));
      }
#pragma unroll
      for (int j = 0; j < Blocks; ++j) {
        Sums<T> found = Queries<T>{o, ring.words()}.weights(scores[j], j);
        if (o.columns && j == own_block()) {
#pragma unroll
          for (int e = 0; e < 8; ++e) found.at[e] = row_of(e) == column_of(e) ? 0.f : found.at[e];
        }
        weights[j] = found.rounded();
      }
    }

    Sums<T> products[Blocks];
    Delta<T> delta;
    for (int slice = 0;;) {
      const Tile<T> v = ring.slice(0), grad = ring.slice(1), result = ring.slice(2);
#pragma unroll 1
      for (int panel = 0; panel < kSlice / kSide && slice * kSlice + panel * kSide < o.v.width; ++panel) {
        Sums<T> dv;
        if (const Operand<T> earlier = result.left(own_block(), panel); o.resumes) {
          dv = Sums<T>::of(earlier);
        } else {
          delta.add(earlier, grad.right_transposed(own_block(), panel));
        }
        const Operand<T> values = v.left(own_block(), panel);
#pragma unroll
        for (int j = 0; j < Blocks; ++j) {
          dv.add(weights[j], grad.right(j, panel));
          products[j].add(values, grad.right_transposed(j, panel));
        }
        result.put(own_block(), panel, dv.rounded());
      }
      result.write(own_block(), o.result, o.line(index), slice * kSlice);
      if (++slice == o.slices) break;
      ring.arrive();
      ring.meet(fetch, index, slice);
    }

    const Line line = o.line(index);
    const Queries<T> queries{o, ring.words()};
    if (!o.resumes) delta.publish(queries, line);
    __syncthreads();
    Operand<T> for_dk[Blocks], for_dq[Blocks], earlier_dq = {}, earlier_dk = {};
#pragma unroll
    for (int j = 0; j < Blocks; ++j) {
      for_dk[j] = queries.score_gradients(weights[j], products[j], j);
      inbox<T, Blocks>(ring.slice(0).start, j).put(own_block(), 0, for_dk[j]);
    }
    const auto read_ahead = [&](int panel) {
      if (o.resumes) earlier_dq = read_square<T>(o.earlier_dq, line, panel), earlier_dk = read_square<T>(o.earlier_dk, line, panel);
    };
    read_ahead(0);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < Blocks; ++j) for_dq[j] = inbox<T, Blocks>(ring.slice(0).start, own_block()).left_transposed(j, 0);
    const Tile<T> outbox = {ring.slice(2).at(own_block(), 0, 0), 5};
#pragma unroll 1
    for (int panel = 0; kSide * panel < o.q.width; ++panel) {
      Sums<T> dq, dk;
#pragma unroll
      for (int j = 0; j < Blocks; ++j) dk.add(for_dk[j], ring.q().right(j, panel)), dq.add(for_dq[j], ring.k().right(j, panel));
#pragma unroll
      for (int e = 0; e < 8; ++e) dq.at[e] += earlier_dq[e], dk.at[e] += earlier_dk[e];
      read_ahead(panel + 1);
      outbox.put(0, 0, dq.rounded()), outbox.put(1, 0, dk.rounded());
      outbox.write(0, o.dq, line, kSide * panel), outbox.write(1, o.dk, line, kSide * panel);
    }
  }
}

// For longer sequences of up to 64 channels: dk and dv stay in registers while the blocks of queries go past.
// Shared memory holds little more than one sequence, so each part of the next comes as soon as its place is free.
template <typename T, int Blocks>
struct Head {
  static constexpr int kPanels = kSlice / kSide, kTileBytes = Blocks * kSliceBlockBytes, kWordBytes = Blocks * kSide * 8;
  static constexpr int kBytes = 5 * kTileBytes + Blocks * Blocks * kSquareBytes + kWordBytes;

  static __device__ __forceinline__ Tile<T> tile(int which) { return {ptx::shared_memory() + which * kTileBytes, kSliceShift}; }
  static __device__ __forceinline__ Tile<T> q() { return tile(0); }
  static __device__ __forceinline__ Tile<T> grad() { return tile(1); }
  static __device__ __forceinline__ Tile<T> v() { return tile(2); }
  static __device__ __forceinline__ Tile<T> k(int parity) { return tile(3 + parity); }
  static __device__ __forceinline__ Tile<T> inbox_of(int block) { return inbox<T, Blocks>(tile(5).start, block); }
  // Once the warp has read its inbox, block 0 of this takes `out`, and block 1 dq.
  static __device__ __forceinline__ Tile<T> own_room() { return {inbox_of(own_block()).start, kSliceShift}; }
  static __device__ __forceinline__ uint32_t words() { return inbox_of(Blocks).start; }
};

template <typename T, int Blocks>
__global__ void __launch_bounds__(Blocks * kWarp, 1) backward_of_heads(const __grid_constant__ Pass o) {
  using H = Head<T, Blocks>;
  constexpr int kPanels = H::kPanels;
  const Queries<T> queries{o, H::words()};
  const auto fetch_keys = [&](unsigned index, int parity) {
    if (index < o.count) H::k(parity).fetch(own_block(), o.k, o.line(index)), H::v().fetch(own_block(), o.v, o.line(index));
  };
  const auto fetch_queries = [&](unsigned index) {
    if (index >= o.count) return;
    H::grad().fetch(own_block(), o.grad, o.line(index)), H::q().fetch(own_block(), o.q, o.line(index));
    o.fetch_words(H::words(), o.lse, o.line(index));
  };
  const auto fetch_out = [&](unsigned index) {
    if (index < o.count) H::own_room().fetch(0, o.earlier, o.line(index));
    ptx::end_group();
  };
  fetch_keys(blockIdx.x, 0), fetch_queries(blockIdx.x), fetch_out(blockIdx.x);
  int parity = 0;
  for (unsigned index = blockIdx.x; index < o.count; index += gridDim.x, parity ^= 1) {
    ptx::wait_for_copies<0>();
    queries.convert();
    __syncwarp();
    Delta<T> delta;
    Operand<T> keys[kPanels], values[kPanels];
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      delta.add(H::own_room().left(0, p), H::grad().right_transposed(own_block(), p));
      keys[p] = H::k(parity).left(own_block(), p), values[p] = H::v().left(own_block(), p);
    }
    delta.publish(queries, o.line(index));
    __syncthreads();
    fetch_keys(index + gridDim.x, parity ^ 1);

    Sums<T> dk[kPanels], dv[kPanels];
#pragma unroll 1
    for (int j = 0; j < Blocks; ++j) {
      Sums<T> scores, products;
#pragma unroll
      for (int p = 0; p < kPanels; ++p) scores.add(keys[p], H::q().right_transposed(j, p));
      const Operand<T> weights = queries.weights(scores, j).rounded();
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        products.add(values[p], H::grad().right_transposed(j, p));
        dv[p].add(weights, H::grad().right(j, p));
      }
      const Operand<T> gradients = queries.score_gradients(weights, products, j);
      H::inbox_of(j).put(own_block(), 0, gradients);
#pragma unroll
      for (int p = 0; p < kPanels; ++p) dk[p].add(gradients, H::q().right(j, p));
    }
    __syncthreads();
#pragma unroll
    for (int p = 0; p < kPanels; ++p) H::q().put(own_block(), p, dk[p].rounded()), H::grad().put(own_block(), p, dv[p].rounded());
    H::q().write(own_block(), o.dk, o.line(index)), H::grad().write(own_block(), o.result, o.line(index));
    fetch_queries(index + gridDim.x);

    Operand<T> for_dq[Blocks];
#pragma unroll
    for (int j = 0; j < Blocks; ++j) for_dq[j] = H::inbox_of(own_block()).left_transposed(j, 0);
    __syncwarp();
    fetch_out(index + gridDim.x);
    Sums<T> dq[kPanels];
#pragma unroll
    for (int j = 0; j < Blocks; ++j) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) dq[p].add(for_dq[j], H::k(parity).right(j, p));
    }
#pragma unroll
    for (int p = 0; p < kPanels; ++p) H::own_room().put(1, p, dq[p].rounded());
    H::own_room().write(1, o.dq, o.line(index));
  }
}

}  // namespace gazeops::cuda::attention
