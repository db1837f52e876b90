// Stands in for csrc/core/ptx.cuh. A copy lands only when it is waited for, and spoils its place until then, so a
// missing wait or an early refill gives NaN.
#pragma once

#include <deque>
#include <vector>

#include "core/launch.cuh"

namespace gazeops::cuda::ptx {

inline uint32_t shared_memory() { return 0; }

template <typename V>
V& shared(uint32_t address) {
  return *reinterpret_cast<V*>(cuda_host::shared_memory + address);
}

struct Copy {
  uint32_t to, bytes;
  char data[16];
};
inline std::vector<Copy> open_group[1024];
inline std::deque<std::vector<Copy>> groups[1024];

template <int Bytes>
void start_copy(uint32_t to, const void* from, bool exists) {
  using Word = std::conditional_t<Bytes == 16, uint4, uint2>;
  Copy copy = {to, Bytes};
  const Word word = exists ? *static_cast<const Word*>(from) : Word{};
  std::memcpy(copy.data, &word, Bytes);
  std::memset(&shared<Word>(to), -1, Bytes);
  open_group[threadIdx.x].push_back(copy);
}

inline void end_group() { groups[threadIdx.x].push_back(std::exchange(open_group[threadIdx.x], {})); }

template <int Pending>
void wait_for_copies() {
  for (auto& own = groups[threadIdx.x]; own.size() > Pending; own.pop_front()) {
    for (const Copy& copy : own.front()) std::memcpy(&shared<char>(copy.to), copy.data, copy.bytes);
  }
}

inline uint32_t half_of(const uint32_t* words, int index) { return words[index / 2] >> index % 2 * 16 & 0xffff; }

template <bool Transposed>
void load_matrices(uint32_t (&m)[4], uint32_t row) {
  const uint4 own = shared<uint4>(row);
  const cuda_host::Words* rows = cuda_host::exchange(kAllLanes, {own.x, own.y, own.z, own.w});
  const int group = threadIdx.x % kWarp / 4, pair = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i, rows += 8) {
    m[i] = Transposed ? half_of(rows[2 * pair].of, group) | half_of(rows[2 * pair + 1].of, group) << 16 : rows[group].of[pair];
  }
}

template <typename T>
__attribute__((no_sanitize("address", "alignment"), optimize(3))) void multiply(float* sums, const uint32_t* a, const uint32_t* b) {
  const cuda_host::Words* lanes = cuda_host::exchange(kAllLanes, {a[0], a[1], a[2], a[3], b[0], b[1]});
  const int group = threadIdx.x % kWarp / 4, pair = threadIdx.x % 4;
  static const std::vector<float> table = [] {
    std::vector<float> all;
    for (int bits = 0; bits < 1 << 16; ++bits) all.push_back(T(bits, T::from_bits()));
    return all;
  }();
  const float* value = table.data();
  for (int e = 0; e < 4; ++e) {
    double sum = sums[e];
    for (int k = 0; k < 16; ++k) {
      const uint32_t left = lanes[4 * group + k % 8 / 2].of[e / 2 + k / 8 * 2];
      const uint32_t right = lanes[4 * (2 * pair + e % 2) + k % 8 / 2].of[4 + k / 8];
      sum += value[left >> k % 2 * 16 & 0xffff] * value[right >> k % 2 * 16 & 0xffff];
    }
    sums[e] = sum;
  }
}

template <typename T>
uint32_t round_two(float low, float high) {
  return T(low).x | uint32_t(T(high).x) << 16;
}

inline float power_of_two(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace gazeops::cuda::ptx
