// One launch of the CUDA attention kernels: all sequences, or all rows or columns of a batch of maps.
#pragma once

#include "attention/squares.cuh"

namespace gazeops::cuda::attention {

// Kernels are built for 1, 2, 3, 4, 7, 8 and 13 blocks. A line takes the least that holds it, and so fills this many.
constexpr int full_blocks(int blocks) { return blocks > 8 ? 8 : blocks == 7 ? 4 : blocks - 1; }

struct Pass {
  Lines q, k, v;
  // Forward, `earlier` is what the columns have left of `out`. Backward it is the same for `dv`, or else `out` itself.
  Lines earlier;
  Lines grad, earlier_dq, earlier_dk;
  Result result, dq, dk;  // `result` is `out` or `dv`
  double* lse;            // a dense [sample, row, column]
  double* statistics;     // like it, with room for the `Statistics` that the columns hand to the rows
  float scale;
  unsigned lines, count;      // in a sample, and in all
  unsigned reciprocal, bits;  // index / lines is index * reciprocal >> bits
  int length, panels, slices, stages;  // `panels` are those of q and k
  bool columns;  // which do not see the pixel itself
  bool resumes;  // these are rows that follow the columns

  __device__ __forceinline__ Tokens tokens(unsigned index, int block = warp()) const {
    if (resumes) index = count - 1 - index;  // begin with what is still in L2
    const unsigned sample = uint64_t(index) * reciprocal >> bits;
    return {sample, index - sample * lines, block, length - kSide * block};
  }

  __device__ __forceinline__ unsigned pixel(const Tokens& at, int row) const {
    return at.sample * lines * length + (columns ? at.position(row) * lines + at.line : at.line * length + at.position(row));
  }

  // Starts to copy a word for each token.
  __device__ __forceinline__ void fetch_words(uint32_t to, const double* from, const Tokens& at) const {
    if (lane() < kSide) ptx::start_copy<8>(to + 8 * at.position(lane()), from + pixel(at, lane()), lane() < at.count);
  }
};

// A line of q or k. It is a tile for each panel, so that one binary serves all widths; a long head is one slice.
template <typename T, int Blocks>
struct Heads {
  using Part = Tile<T, (Blocks > 8 ? kSlice : kSide)>;
  static constexpr int kPartPanels = Part::kVectors / 2, kPartBytes = Blocks * Part::kBlockBytes;
  static constexpr int bytes(const Pass& o) { return kPartPanels > 1 ? kPartBytes : o.panels * kPartBytes; }

  uint32_t start;

  __device__ __forceinline__ Part part(int panel) const { return {kPartPanels > 1 ? start : start + panel * kPartBytes}; }
  __device__ __forceinline__ Operand<T> left(int block, int panel) const { return part(panel).left(block, panel % kPartPanels); }
  __device__ __forceinline__ Operand<T> right(int block, int panel) const { return part(panel).right(block, panel % kPartPanels); }
  __device__ __forceinline__ Operand<T> right_transposed(int block, int panel) const {
    return part(panel).right_transposed(block, panel % kPartPanels);
  }
};

constexpr int kMostStages = 4;

// A ring of buffers that copies fill while the block works on an earlier one. A step is one slice of a line. If v has
// one slice, a block takes many lines; otherwise it takes one, and needs only one buffer for q, k and the words.
template <typename T, int Blocks, int Slices>
struct Ring {
  static constexpr int kSliceBytes = Blocks * Slice<T>::kBlockBytes, kWordBytes = Blocks * kSide * 8;

  static constexpr int line_bytes(const Pass& o) { return 2 * Heads<T, Blocks>::bytes(o) + kWordBytes; }
  static constexpr int bytes(const Pass& o) {
    return o.stages * Slices * kSliceBytes + (o.slices == 1 ? o.stages : 1) * line_bytes(o);
  }

  const Pass& o;
  int stage;

  __device__ __forceinline__ Slice<T> slice(int which) const { return {ptx::shared_memory() + (stage * Slices + which) * kSliceBytes}; }
  __device__ __forceinline__ uint32_t words() const {
    return Ring{o, o.stages}.slice(0).start + (o.slices == 1 ? stage : 0) * line_bytes(o);
  }
  __device__ __forceinline__ Heads<T, Blocks> q() const { return {words() + kWordBytes}; }
  __device__ __forceinline__ Heads<T, Blocks> k() const { return {q().start + Heads<T, Blocks>::bytes(o)}; }

  // `fetch(ring, tokens, slice)` starts a step's copies, but for those of q, k and v.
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
    const int which = o.slices == 1 ? 0 : ahead;
    index += (ahead - which) * gridDim.x;
    if (index < o.count && which < o.slices) {
      const Tokens tokens = o.tokens(index);
#pragma unroll 1
      for (int panel = 0; which == 0 && panel < o.panels; panel += Heads<T, Blocks>::kPartPanels) {
        q().part(panel).fetch(warp(), o.q, tokens, kSide * panel);
        k().part(panel).fetch(warp(), o.k, tokens, kSide * panel);
      }
      slice(0).fetch(warp(), o.v, tokens, which * kSlice);
      fetch(*this, tokens, which);
    }
    ptx::end_group();
  }
};

}  // namespace gazeops::cuda::attention
