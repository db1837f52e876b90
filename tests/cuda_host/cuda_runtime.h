// Stands in for CUDA's header, so that a host compiler builds the kernels' own source and registers it for CPU
// tensors. Blocks run one after another; the threads of a block are fibers (see runtime.cpp).
#pragma once

#include <torch/csrc/stable/library.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#undef STABLE_TORCH_LIBRARY_IMPL
#define STABLE_TORCH_LIBRARY_IMPL(space, key, m) _STABLE_TORCH_LIBRARY_IMPL(space, CPU, m, __COUNTER__)

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

namespace cuda_host {

cudaError_t run_grid(dim3 grid, dim3 block, const std::function<void()>& thread);

// Every lane of the warp gives a word and takes that of lane `source`.
uint64_t exchange(unsigned mask, uint64_t word, unsigned source);

template <typename T>
T shuffle(unsigned mask, T value, unsigned source) {
  uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  word = exchange(mask, word, source);
  std::memcpy(&value, &word, sizeof value);
  return value;
}

}  // namespace cuda_host

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return cuda_host::run_grid(config->gridDim, config->blockDim, [&] { kernel(arguments...); });
}

void __syncthreads();

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return cuda_host::shuffle(mask, value, threadIdx.x % 32 ^ bits);
}

using std::max;
using std::min;
#define __expf expf  // glibc declares the name
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
