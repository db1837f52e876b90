// One launch of the CUDA attention kernels: all sequences, or all rows or columns of a batch of maps.
#pragma once

#include "attention/squares.cuh"

namespace gazeops::cuda::attention {

struct Pass {
  Lines q, k, v;
  // Forward, `earlier` is what the columns have left of `out`. Backward it is the same for `dv`, or else `out` itself.
  Lines earlier, result;
  Lines grad, earlier_dq, earlier_dk, dq, dk;
  double* lse;         // a dense [sample, row, column]
  double* statistics;  // like it, with room for the `Statistics` that the columns hand to the rows
  float scale;
  unsigned lines, count;  // in a sample, and in all
  int length, shift, slices, stages;  // `shift` is that of q's and k's tiles
  bool columns;  // which do not see the pixel itself
  bool resumes;  // these are rows that follow the columns
  bool reverse;

  __device__ __forceinline__ Line line(unsigned index) const {
    if (reverse) index = count - 1 - index;  // begin with what is still in L2
    return {index / lines, index % lines, length};
  }

  __device__ __forceinline__ int64_t pixel(const Line& at, int position) const {
    return int64_t(at.sample) * lines * length + (columns ? int64_t(position) * lines + at.line : int64_t(at.line) * length + position);
  }

  // Starts to copy a word for each of the warp's own tokens.
  __device__ __forceinline__ void fetch_words(uint32_t to, const double* from, const Line& at) const {
    const int position = kSide * own_block() + lane();
    if (lane() < kSide) ptx::start_copy<8>(to + 8 * position, from + pixel(at, position), position < length);
  }
};

// A ring of buffers that copies fill while the block works on an earlier one. A step is one slice of a line. If v has
// one slice, a block takes many lines; otherwise it takes one, and needs only one buffer for q, k and the words.
template <typename T, int Blocks, int Tiles>
struct Ring {
  static constexpr int kTileBytes = Blocks * kSliceBlockBytes, kWordBytes = Blocks * kSide * 8;

  static constexpr int line_bytes(const Pass& o) { return (2 * Blocks * kSide << o.shift) + kWordBytes; }
  static constexpr int bytes(const Pass& o) {
    return o.stages * Tiles * kTileBytes + (o.slices == 1 ? o.stages : 1) * line_bytes(o);
  }

  const Pass& o;
  int stage;

  __device__ __forceinline__ Tile<T> slice(int tile) const {
    return {ptx::shared_memory() + (stage * Tiles + tile) * kTileBytes, kSliceShift};
  }
  __device__ __forceinline__ Tile<T> q() const {
    return {slice(0).start + (o.stages - stage) * Tiles * kTileBytes + (o.slices == 1 ? stage : 0) * line_bytes(o), o.shift};
  }
  __device__ __forceinline__ Tile<T> k() const { return {q().start + (Blocks * kSide << o.shift), o.shift}; }
  __device__ __forceinline__ uint32_t words() const { return k().start + (Blocks * kSide << o.shift); }

  // `fetch(ring, line, slice)` starts a step's copies.
  template <typename Fetch>
  __device__ __forceinline__ void fill(const Fetch& fetch) {
#pragma unroll 1
    for (stage = 0; stage < o.stages - 1; ++stage) start(fetch, blockIdx.x, stage);
  }

  // Moves on to the next step, and waits for this thread's part of it.
  __device__ __forceinline__ void arrive() {
    stage = stage + 1 == o.stages ? 0 : stage + 1;
    if (o.stages == 2) {
      ptx::wait_for_copies<0>();
    } else if (o.stages == 3) {
      ptx::wait_for_copies<1>();
    } else {
      ptx::wait_for_copies<2>();
    }
  }

  // Waits for the other threads, then refills the buffer that all have just left.
  template <typename Fetch>
  __device__ __forceinline__ void meet(const Fetch& fetch, unsigned index, int slice) const {
    __syncthreads();
    Ring{o, (stage ? stage : o.stages) - 1}.start(fetch, index, slice + o.stages - 1);
  }

 private:
  template <typename Fetch>
  __device__ __forceinline__ void start(const Fetch& fetch, unsigned index, int ahead) const {
    const int slice = o.slices == 1 ? 0 : ahead;
    index += (ahead - slice) * gridDim.x;
    if (index < o.count && slice < o.slices) {
      const Line line = o.line(index);
      if (slice == 0) q().fetch(own_block(), o.q, line), k().fetch(own_block(), o.k, line);
      this->slice(0).fetch(own_block(), o.v, line, slice * kSlice);
      fetch(*this, line, slice);
    }
    ptx::end_group();
  }
};

}  // namespace gazeops::cuda::attention
