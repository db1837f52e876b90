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
#define __grid_constant__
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
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
inline cudaError_t cudaFuncSetAttribute(auto*, cudaFuncAttribute, int) { return cudaSuccess; }

namespace cuda_host {

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

inline char* shared_memory;  // the launch's own allocation, so the sanitizer knows where it ends

// Every lane of the warp gives up to six words, and sees those of all lanes until the next exchange.
struct Words {
  uint32_t of[6];
};
const Words* exchange(unsigned mask, const Words& words);

template <typename T>
T shuffle(unsigned mask, T value, unsigned source) {
  Words words = {};
  std::memcpy(&words, &value, sizeof value);
  std::memcpy(&value, exchange(mask, words) + source, sizeof value);
  return value;
}

}  // namespace cuda_host

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return cuda_host::run_grid(*config, [&] { kernel(arguments...); });
}

void __syncthreads();
inline void __syncwarp() { cuda_host::exchange(0xffffffff, {}); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return cuda_host::shuffle(mask, value, threadIdx.x % 32 ^ bits);
}

using std::max;
using std::min;
#define __expf expf  // glibc declares the name
inline float __fmul_rn(float a, float b) { return a * b; }
inline uint4 __ldcs(const uint4* address) { return *address; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return std::bit_cast<unsigned>(value); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
