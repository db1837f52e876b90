// What the CUDA attention kernels are made of: 16×16 squares in a warp's registers, and tiles in shared memory.
// A block is 16 tokens of a line, and a panel is 16 channels.
#pragma once

#include "core/pack.cuh"
#include "core/ptx.cuh"

namespace gazeops::cuda::attention {

constexpr int kSide = 16;
constexpr int kSlice = 64, kSliceShift = 7, kSliceBlockBytes = kSide << kSliceShift;  // v goes by slices of channels
constexpr int kSquareBytes = 2 * kSide * kSide;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
// The block of tokens that this warp looks after.
__device__ __forceinline__ int own_block() { return threadIdx.x / kWarp; }

// A thread holds eight elements of a square: two pairs of neighbours in each of two rows.
__device__ __forceinline__ int half_of(int element) { return element / 2 % 2; }
__device__ __forceinline__ int row_of(int element) { return lane() / 4 + 8 * half_of(element); }
__device__ __forceinline__ int column_of(int element) { return lane() % 4 * 2 + element % 2 + element / 4 * 8; }

// Callers subtract first. Folding log2(e) into the scale would save a product but ruin large scores.
__device__ __forceinline__ float exponential(float x) { return ptx::power_of_two(x * 1.4426950408889634f); }

template <typename T>
struct Operand {
  uint32_t words[4];

  __device__ __forceinline__ float operator[](int element) const {
    return Pack<T>{{words[0], words[1], words[2], words[3]}}[element];
  }
};

template <typename T>
struct Sums {
  float at[8] = {};

  static __device__ __forceinline__ Sums of(const Operand<T>& x) {
    Sums sums;
#pragma unroll
    for (int e = 0; e < 8; ++e) sums.at[e] = x[e];
    return sums;
  }

  __device__ __forceinline__ void add(const Operand<T>& left, const Operand<T>& right) {
    ptx::multiply<T>(at, left.words, right.words);
    ptx::multiply<T>(at + 4, left.words, right.words + 2);
  }

  __device__ __forceinline__ Sums& scale_rows(const float (&factors)[2]) {
#pragma unroll
    for (int e = 0; e < 8; ++e) at[e] *= factors[half_of(e)];
    return *this;
  }

  // As the left side of the next product.
  __device__ __forceinline__ Operand<T> rounded() const {
    Operand<T> x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x.words[i] = ptx::round_two<T>(at[2 * i], at[2 * i + 1]);
    return x;
  }
};

// A tensor as [sample, line, position, channel].
struct Lines {
  uint16_t* data;
  int64_t sample_step, line_step, step, channel_step;
  int width;
  bool vectors;  // its channels can be taken 16 bytes at a time; only results may lack that
};

struct Line {
  unsigned sample, line;
  int length;

  __device__ __forceinline__ int64_t offset(const Lines& x, int position) const {
    return sample * x.sample_step + line * x.line_step + position * x.step;
  }
};

// [tokens, channels] in shared memory. Each row has its 16-byte vectors in an order of its own, so that the same
// vector of eight rows covers all banks.
template <typename T>
struct Tile {
  uint32_t start;
  int shift;  // a row has 2^shift bytes, 32 or more

  __device__ __forceinline__ uint32_t at(int block, int row, int vector) const {
    const int order = row % 8 >> (shift < 7 ? 7 - shift : 0);
    return start + (block * kSide << shift) + ((row << shift) + ((vector ^ order) << 4));
  }

  // A square as the left side of a product, as the right side, and transposed as the right side.
  __device__ __forceinline__ Operand<T> left(int block, int panel) const {
    return load<false>(at(block, lane() % 16, 2 * panel + lane() / 16));
  }
  __device__ __forceinline__ Operand<T> right(int block, int panel) const {
    return load<true>(at(block, lane() % 16, 2 * panel + lane() / 16));
  }
  __device__ __forceinline__ Operand<T> right_transposed(int block, int panel) const {
    return load<false>(crosswise(block, panel));
  }
  __device__ __forceinline__ Operand<T> left_transposed(int block, int panel) const {
    return load<true>(crosswise(block, panel));
  }

  __device__ __forceinline__ void put(int block, int panel, const Operand<T>& x) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::shared<uint32_t>(at(block, lane() / 4, 2 * panel + i / 2) + (i % 2 * 8 << shift) + lane() % 4 * 4) = x.words[i];
    }
  }

  // Starts to copy the warp's own tokens into `block`, with zeros for what does not exist.
  __device__ __forceinline__ void fetch(int block, const Lines& x, const Line& line, int first_channel = 0) const {
    const int vector = lane() & ((1 << (shift - 4)) - 1), channel = first_channel + 8 * vector, rows = 512 >> shift;
    int row = lane() >> (shift - 4);
    const int left = channel < x.width ? line.length - kSide * own_block() : 0;
    const uint16_t* from = x.data + line.offset(x, kSide * own_block() + row) + channel;
    for (int turn = 0; turn < 1 << (shift - 5); ++turn, row += rows, from += rows * x.step) {
      ptx::start_copy<16>(at(block, row, vector), from, row < left);
    }
  }

  // The reverse, for what the warp has `put`.
  __device__ __forceinline__ void write(int block, const Lines& x, const Line& line, int first_channel = 0) const {
    __syncwarp();
    if (x.vectors) {
      const int vector = lane() & ((1 << (shift - 4)) - 1), channel = first_channel + 8 * vector, rows = 512 >> shift;
      int row = lane() >> (shift - 4);
      const int left = channel < x.width ? line.length - kSide * own_block() : 0;
      uint16_t* to = x.data + line.offset(x, kSide * own_block() + row) + channel;
      for (int turn = 0; turn < 1 << (shift - 5); ++turn, row += rows, to += rows * x.step) {
        const uint4 values = ptx::shared<uint4>(at(block, row, vector));
        if (row < left) *reinterpret_cast<uint4*>(to) = values;
      }
    } else {
      write_elements(block, x, line, first_channel);
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ uint32_t crosswise(int block, int panel) const {
    return at(block, lane() % 8 + lane() / 16 * 8, 2 * panel + lane() / 8 % 2);
  }

  template <bool Transposed>
  static __device__ __forceinline__ Operand<T> load(uint32_t address) {
    Operand<T> x;
    ptx::load_matrices<Transposed>(x.words, address);
    return x;
  }

  // Neighbouring lanes take neighbouring tokens, which suits the rows of an NCHW map.
  __device__ __forceinline__ void write_elements(int block, const Lines& x, const Line& line, int first_channel) const {
    const int row = lane() % kSide, position = kSide * own_block() + row;
    if (position >= line.length) return;
#pragma unroll 1
    for (int vector = lane() / kSide; vector < 1 << (shift - 4); vector += 2) {
      const int channel = first_channel + 8 * vector;
      const Pack<T> values = ptx::shared<Pack<T>>(at(block, row, vector));
      uint16_t* to = x.data + line.offset(x, position) + channel * x.channel_step;
#pragma unroll
      for (int i = 0; i < 8; ++i, to += x.channel_step) {
        if (channel + i < x.width) *to = values.words[i / 2] >> i % 2 * 16;
      }
    }
  }
};

// A square of the warp's own tokens, straight from memory.
template <typename T>
__device__ __forceinline__ Operand<T> read_square(const Lines& x, const Line& line, int panel) {
  Operand<T> square = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int position = kSide * own_block() + row_of(2 * i), channel = kSide * panel + column_of(2 * i);
    if (position < line.length && channel < x.width) {
      square.words[i] = *reinterpret_cast<const uint32_t*>(x.data + line.offset(x, position) + channel);
    }
  }
  return square;
}

}  // namespace gazeops::cuda::attention
