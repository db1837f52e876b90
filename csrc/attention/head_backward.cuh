// Backward for sequences of more than eight blocks and up to 64 channels, as vision transformers have. dk and dv stay in
// registers while the blocks of queries go past. Shared memory holds little more than one sequence, so each part of
// the next is fetched as soon as its place is free.
#pragma once

#include "attention/backward.cuh"

namespace gazeops::cuda::attention {

template <typename T, int Blocks>
struct Head {
  static constexpr int kSliceBytes = Blocks * Slice<T>::kBlockBytes;
  static constexpr int kBytes = 5 * kSliceBytes + Blocks * Blocks * kSquareBytes + Blocks * kSide * sizeof(Statistics);

  static __device__ __forceinline__ Slice<T> slice(int which) { return {ptx::shared_memory() + which * kSliceBytes}; }
  static __device__ __forceinline__ Slice<T> q() { return slice(0); }
  static __device__ __forceinline__ Slice<T> grad() { return slice(1); }
  static __device__ __forceinline__ Slice<T> v() { return slice(2); }
  static __device__ __forceinline__ Slice<T> k(int parity) { return slice(3 + parity); }
  static __device__ __forceinline__ Panel<T> inbox_of(int block) { return inbox<T, Blocks>(slice(5).start, block); }
  // Once an inbox has been read, its first block takes `out`, and its second dq.
  static __device__ __forceinline__ Slice<T> room_of(int block) { return {inbox_of(block).start}; }
  static __device__ __forceinline__ uint32_t words() { return inbox_of(Blocks).start; }
};

// A warp's blocks. They share each square that it loads from shared memory, whose bandwidth would otherwise be the limit.
// The last warp may have a block twice.
constexpr int kOwn = 2;

template <typename T, int Blocks>
__global__ void __launch_bounds__(ceil_div(Blocks, kOwn) * kWarp, 1) head_backward(const __grid_constant__ Pass o) {
  using H = Head<T, Blocks>;
  const Queries<T> queries{o, H::words()};
  const auto block = [](int i) { return min(kOwn * warp() + i, Blocks - 1); };
  const auto each_block = [&](unsigned index, const auto& body) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (index < o.count && kOwn * warp() + i < Blocks) body(i, o.tokens(index, block(i)));
    }
  };
  const auto fetch_keys = [&](unsigned index, int parity) {
    each_block(index, [&](int, const Tokens& at) { H::k(parity).fetch(at.block, o.k, at), H::v().fetch(at.block, o.v, at); });
  };
  const auto fetch_queries = [&](unsigned index) {
    each_block(index, [&](int, const Tokens& at) {
      H::grad().fetch(at.block, o.grad, at), H::q().fetch(at.block, o.q, at);
      o.fetch_words(H::words(), o.lse, at);
    });
  };
  const auto fetch_out = [&](unsigned index) {
    each_block(index, [&](int, const Tokens& at) { H::room_of(at.block).fetch(0, o.earlier, at); });
    ptx::end_group();
  };
  const float scale[2] = {o.scale, o.scale};
  fetch_keys(blockIdx.x, 0), fetch_queries(blockIdx.x), fetch_out(blockIdx.x);
  int parity = 0;
  for (unsigned index = blockIdx.x; index < o.count; index += gridDim.x, parity ^= 1) {
    ptx::wait_for_copies<0>();
    each_block(index, [&](int, const Tokens& at) {
      queries.convert(at.block);
      __syncwarp();
      Delta<T> delta;
#pragma unroll
      for (int p = 0; p < kPanels; ++p) delta.add(H::room_of(at.block).left(0, p), H::grad().right_transposed(at.block, p));
      delta.publish(queries, at);
    });
    Operand<T> keys[kOwn][kPanels], values[kOwn][kPanels];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) keys[i][p] = H::k(parity).left(block(i), p), values[i][p] = H::v().left(block(i), p);
    }
    __syncthreads();
    fetch_keys(index + gridDim.x, parity ^ 1);

    Sums<T> dk[kOwn][kPanels], dv[kOwn][kPanels];
#pragma unroll 1
    for (int j = 0; j < Blocks; ++j) {
      Sums<T> scores[kOwn], products[kOwn];
      Operand<T> weights[kOwn], gradients[kOwn];
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const Operand<T> q = H::q().right_transposed(j, p);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) scores[i].add(keys[i][p], q);
      }
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const Operand<T> grad = H::grad().right_transposed(j, p);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) products[i].add(values[i][p], grad);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) weights[i] = queries.weights(scores[i], block(i), j).rounded();
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const Operand<T> grad = H::grad().right(j, p);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) dv[i][p].add(weights[i], grad);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) gradients[i] = queries.score_gradients(weights[i], products[i], j);
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const Operand<T> q = H::q().right(j, p);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) dk[i][p].add(gradients[i], q);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) H::inbox_of(j).put(block(i), 0, gradients[i]);
    }
    __syncthreads();
    each_block(index, [&](int i, const Tokens& at) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        H::q().put(at.block, p, dk[i][p].scale_rows(scale).rounded());
        H::grad().put(at.block, p, dv[i][p].rounded());
      }
      H::q().write(at.block, o.dk.lines, at), H::grad().write(at.block, o.result.lines, at);
    });
    fetch_queries(index + gridDim.x);

    Operand<T> gradients[kOwn][Blocks];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
#pragma unroll
      for (int j = 0; j < Blocks; ++j) gradients[i][j] = H::inbox_of(block(i)).left_transposed(j, 0);
    }
    __syncwarp();
    fetch_out(index + gridDim.x);
    Sums<T> dq[kOwn][kPanels];
#pragma unroll
    for (int j = 0; j < Blocks; ++j) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const Operand<T> k = H::k(parity).right(j, p);
#pragma unroll
        for (int i = 0; i < kOwn; ++i) dq[i][p].add(gradients[i][j], k);
      }
    }
    each_block(index, [&](int i, const Tokens& at) {
#pragma unroll
      for (int p = 0; p < kPanels; ++p) H::room_of(at.block).put(1, p, dq[i][p].scale_rows(scale).rounded());
      H::room_of(at.block).write(1, o.dq.lines, at);
    });
  }
}

}  // namespace gazeops::cuda::attention
