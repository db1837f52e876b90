// What the CUDA attention kernels are made of: 16×16 squares in a warp's registers, and tiles in shared memory.
// A block is 16 tokens of a line, and a panel is 16 channels.
#pragma once

#include "core/pack.cuh"
#include "core/ptx.cuh"

namespace gazeops::cuda::attention {

constexpr int kSide = 16;
constexpr int kSlice = 64, kPanels = kSlice / kSide;  // v goes by slices of channels
constexpr int kSquareBytes = 2 * kSide * kSide;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarp; }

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

// A tensor as [sample, line, position, channel]. Its steps count 16-byte vectors, so 32 bits reach 64 GiB; in 64 bits
// the addresses would take as many instructions as all the rest.
struct Lines {
  uint4* data;
  unsigned sample_step, line_step, step;
  int width;
};

// A result of any layout, with steps that count elements. Null where it has the layout of `Lines`.
struct Scattered {
  uint16_t* data;
  int64_t sample_step, line_step, step, channel_step;
};

struct Result {
  Lines lines;
  Scattered scattered;
};

// One block of one line.
struct Tokens {
  unsigned sample, line;
  int block, count;  // how many of the line's tokens lie in this block or after it

  __device__ __forceinline__ int position(int row) const { return kSide * block + row; }
  __device__ __forceinline__ unsigned offset(const Lines& x, int row) const {
    return sample * x.sample_step + line * x.line_step + position(row) * x.step;
  }
};

// [tokens, channels] in shared memory. Each row has its 16-byte vectors in an order of its own, so that the same
// vector of eight rows covers all banks.
template <typename T, int Channels>
struct Tile {
  static constexpr int kVectors = Channels / 8, kRowBytes = 2 * Channels, kBlockBytes = kSide * kRowBytes;
  uint32_t start;  // a multiple of a row's size, so an XOR of an address moves along its row

  __device__ __forceinline__ uint32_t at(int block, int row, int vector) const {
    return start + block * kBlockBytes + (row * kRowBytes + 16 * (vector ^ (row & 7) * kVectors / 8));
  }

  // A square as the left or right side of a product.
  __device__ __forceinline__ Operand<T> left(int block, int panel) const { return load<false>(downward(block, panel)); }
  __device__ __forceinline__ Operand<T> right(int block, int panel) const { return load<true>(downward(block, panel)); }
  __device__ __forceinline__ Operand<T> left_transposed(int block, int panel) const { return load<true>(across(block, panel)); }
  __device__ __forceinline__ Operand<T> right_transposed(int block, int panel) const { return load<false>(across(block, panel)); }

  __device__ __forceinline__ void put(int block, int panel, const Operand<T>& x) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t first = at(block, lane() / 4, 0) + lane() % 4 * 4;
      ptx::shared<uint32_t>((first ^ 16 * (2 * panel + i / 2)) + i % 2 * 8 * kRowBytes) = x.words[i];
    }
  }

  // The warp starts to copy these tokens into `block`, with zeros for what does not exist.
  __device__ __forceinline__ void fetch(int block, const Lines& x, const Tokens& tokens, int first_channel = 0) const {
    each_vector(block, x, tokens, first_channel, [](uint32_t here, uint4* there, bool exists) { ptx::start_copy<16>(here, there, exists); });
  }

  // The reverse, for what the warp has `put`.
  __device__ __forceinline__ void write(int block, const Lines& x, const Tokens& tokens, int first_channel = 0) const {
    __syncwarp();
    each_vector(block, x, tokens, first_channel, [](uint32_t here, uint4* there, bool exists) {
      const uint4 values = ptx::shared<uint4>(here);
      if (exists) *there = values;
    });
    __syncwarp();
  }

  __device__ __forceinline__ void write(int block, const Result& x, const Tokens& tokens, int first_channel) const {
    if (!x.scattered.data) return write(block, x.lines, tokens, first_channel);
    __syncwarp();
    scatter(block, x, tokens, first_channel);
    __syncwarp();
  }

 private:
  // The order of a square's four quarters.
  __device__ __forceinline__ uint32_t downward(int block, int panel) const {
    return (at(0, lane() % 16, lane() / 16) ^ 32 * panel) + block * kBlockBytes;
  }
  __device__ __forceinline__ uint32_t across(int block, int panel) const {
    return (at(0, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2) ^ 32 * panel) + block * kBlockBytes;
  }

  template <bool Transposed>
  static __device__ __forceinline__ Operand<T> load(uint32_t address) {
    Operand<T> x;
    ptx::load_matrices<Transposed>(x.words, address);
    return x;
  }

  template <typename Body>
  __device__ __forceinline__ void each_vector(int block, const Lines& x, const Tokens& tokens, int first_channel, const Body& body) const {
    const int vector = lane() % kVectors, row = lane() / kVectors;
    const int count = first_channel + 8 * vector < x.width ? tokens.count - row : 0;
    const unsigned first = tokens.offset(x, row) + (first_channel >> 3) + vector;
#pragma unroll
    for (int down = 0; down < kSide; down += kWarp / kVectors) {
      body(at(block, row + down % 8, vector) + down / 8 * 8 * kRowBytes, x.data + (first + down * x.step), down < count);
    }
  }

  // Neighbouring lanes take neighbouring tokens, which suits the rows of an NCHW map.
  __device__ __forceinline__ void scatter(int block, const Result& result, const Tokens& tokens, int first_channel) const {
    const Scattered& x = result.scattered;
    const int row = lane() % kSide;
    if (row >= tokens.count) return;
    uint16_t* token = x.data + tokens.sample * x.sample_step + tokens.line * x.line_step + tokens.position(row) * x.step;
#pragma unroll 1
    for (int vector = lane() / kSide; vector < kVectors; vector += 2) {
      const int channel = first_channel + 8 * vector, count = result.lines.width - channel;
      const Pack<T> values = ptx::shared<Pack<T>>(at(block, row, vector));
      uint16_t* to = token + channel * x.channel_step;
#pragma unroll
      for (int i = 0; i < 8; ++i, to += x.channel_step) {
        if (i < count) *to = values.words[i / 2] >> i % 2 * 16;
      }
    }
  }
};

template <typename T>
using Slice = Tile<T, kSlice>;
template <typename T>
using Panel = Tile<T, kSide>;

// A square straight from memory.
template <typename T>
__device__ __forceinline__ Operand<T> read_square(const Lines& x, const Tokens& tokens, int panel) {
  Operand<T> square = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned row = row_of(2 * i), vector = 2 * panel + i / 2;
    if (int(row) < tokens.count && int(8 * vector) < x.width) {
      square.words[i] = reinterpret_cast<const uint32_t*>(x.data + (tokens.offset(x, row) + vector))[lane() % 4];
    }
  }
  return square;
}

}  // namespace gazeops::cuda::attention
