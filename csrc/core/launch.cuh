// The launcher that every CUDA kernel goes through: device guard, current stream, grid limits and error check.
#pragma once

#include <cuda_runtime.h>

#include <functional>

#include "core/checks.h"
#include "core/elements.h"

namespace gazeops::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;
constexpr int kSharedBytes = 227 << 10;  // the most that a block gets on Hopper, the only GPU where we ask for any

__device__ __forceinline__ unsigned warp_index() { return blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp; }

// How many to size a grid for: the GPU's own, times the launch setting.
int multiprocessors(const Tensor& on);

// Calls `enqueue` with the tensor's GPU current and torch's stream for it, and throws if it returns an error.
void on_stream_of(const Tensor& on, const std::function<cudaError_t(cudaStream_t)>& enqueue);

// Lets the grid start while the stream's last kernel still runs, if the current GPU and our code for it can.
void allow_early_start(cudaLaunchConfig_t& config);

// A kernel that may have started early calls this before it touches what the one before it uses.
__device__ __forceinline__ void wait_for_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

struct Grid {
  int64_t blocks;
  bool early;

  Grid(int64_t blocks, bool early = false) : blocks(blocks), early(early) {}
};

// Runs a one-dimensional grid, which may be empty, on the GPU that holds `on`. Each block gets `shared_bytes`.
template <typename... Parameters, typename... Arguments>
void launch_with_shared(const Tensor& on, void (*kernel)(Parameters...), Grid grid, int threads, int shared_bytes,
                        Arguments... arguments) {
  if (grid.blocks == 0) return;
  // Well inside CUDA's limit, and low enough for kernels to number their warps in 32 bits.
  STD_TORCH_CHECK(grid.blocks * ceil_div(threads, kWarp) <= INT32_MAX, "the tensor is too large for one CUDA grid");
  on_stream_of(on, [&](cudaStream_t stream) {
    // Always the same limit, since another thread may be about to launch this kernel with more.
    if (shared_bytes > 0) {
      if (auto error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes)) return error;
    }
    cudaLaunchConfig_t config = {};
    config.dynamicSmemBytes = shared_bytes;
    config.gridDim = dim3(grid.blocks);
    config.blockDim = dim3(threads);
    config.stream = stream;
    if (grid.early) allow_early_start(config);
    return cudaLaunchKernelEx(&config, kernel, arguments...);
  });
}

template <typename... Parameters, typename... Arguments>
void launch(const Tensor& on, void (*kernel)(Parameters...), Grid grid, int threads, Arguments... arguments) {
  launch_with_shared(on, kernel, grid, threads, 0, arguments...);
}

}  // namespace gazeops::cuda
