// Loaded in front of the CUDA kernels' host build, this logs each launch in place of running it.
#include <cuda_runtime.h>

#include <cstdio>

cudaError_t cuda_host::run_grid(const cudaLaunchConfig_t&, const std::function<void()>&) {
  std::fputs("launch\n", stderr);
  return cudaSuccess;
}
