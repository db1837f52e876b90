// What the CUDA strip kernels share: a formula's value at one element of a pack, and where sums go.
#pragma once

#include "core/pack.cuh"
#include "strips/kernels.h"

namespace gazeops::cuda {
namespace {

using strips::Operands;

struct Math {
  static __device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }
  static __device__ __forceinline__ float sigmoid_of_sum(float a, float b) { return sigmoid(a + b); }
};

template <typename Formula, typename T, typename... Rest>
__device__ __forceinline__ auto evaluate(const Pack<T> (&maps)[3], int i, Rest... rest) {
  float elements[3] = {};
#pragma unroll
  for (int m = 0; m < Formula::kMaps; ++m) elements[m] = maps[m][i];
  return Formula::template at<Math>(elements, rest...);
}

// Where the sums of one strip go. With one part, that is the strip itself; else `partial`, which holds
// [outer, parts, size] floats, for add_parts.
struct Sums {
  void* strip;
  float* partial;
  int64_t parts, size;  // size = the strip's length * inner
  float scale;
  unsigned channels;  // of an NCHW map whose strips are to have their channels innermost; else 1

  __device__ __forceinline__ float* part_of(int64_t outer, int64_t part) const {
    return partial + (outer * parts + part) * size;
  }

  template <typename T>
  __device__ __forceinline__ T* strip_of(unsigned outer) const {
    return static_cast<T*>(strip) + outer / channels * size * channels + outer % channels;
  }

  // `own` is strip_of(outer).
  template <typename T>
  __device__ __forceinline__ void put(T* own, int64_t outer, int64_t part, int64_t place, float sum) const {
    if (parts == 1) {
      own[place * channels] = T(sum * scale);
    } else {
      part_of(outer, part)[place] = sum;
    }
  }

  // A pack of the channels at one position.
  template <typename T>
  __device__ __forceinline__ void put(const Share<T>& share, int64_t outer, int64_t part, int64_t place,
                                      float (&sums)[Pack<T>::kSize]) const {
    if (parts > 1) return share.store_floats(part_of(outer, part) + place, sums);
#pragma unroll
    for (float& sum : sums) sum *= scale;
    share.store(static_cast<T*>(strip) + outer * size + place, sums);
  }
};

}  // namespace
}  // namespace gazeops::cuda
