// What ties the CUDA library to torch and to the driver.
#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>

#include "core/launch.cuh"

namespace gazeops::cuda {
namespace {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  STD_TORCH_CHECK(false, "CUDA error in a gazeops kernel: ", cudaGetErrorString(error));
}

// Looked up, not linked, so that the library builds under a torch without CUDA or for another CUDA version.
auto stream_getter() {
  static const auto getter = [] {
    void* torch = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    void* symbol = torch ? dlsym(torch, "aoti_torch_get_current_cuda_stream") : nullptr;
    return reinterpret_cast<AOTITorchError (*)(int32_t device, void** stream)>(symbol);
  }();
  return getter;
}

__global__ void probe() {}

thread_local float grid_scale = 1;

}  // namespace

int multiprocessors(const Tensor& on) {
  int count;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, on.get_device_index()));
  return std::max<int>(count * grid_scale, 1);
}

void allow_early_start(cudaLaunchConfig_t& config) {
  static cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                      .val = {.programmaticStreamSerializationAllowed = 1}};
  // Code that was built for an older GPU also runs on a newer one, and there it would not wait.
  cudaFuncAttributes built;
  check(cudaFuncGetAttributes(&built, probe));
  if (built.ptxVersion >= 90) config.attrs = &early, config.numAttrs = 1;
}

void on_stream_of(const Tensor& on, const std::function<cudaError_t(cudaStream_t)>& enqueue) {
  STD_TORCH_CHECK(stream_getter(), "torch's CUDA library is not loaded");
  const torch::stable::accelerator::DeviceGuard guard(on.get_device_index());
  void* stream;
  TORCH_ERROR_CODE_CHECK(stream_getter()(on.get_device_index(), &stream));
  check(enqueue(static_cast<cudaStream_t>(stream)));
}

}  // namespace gazeops::cuda

// The launch setting of this thread's next kernels: above 1 they take more and smaller tiles, below it fewer.
extern "C" __attribute__((visibility("default"))) void gazeops_scale_grids(float scale) {
  gazeops::cuda::grid_scale = scale;
}

// Null if our kernels can run on the current GPU, else the reason: say a driver that is older than the toolkit, or
// a GPU that the build has no code for.
extern "C" __attribute__((visibility("default"))) const char* gazeops_cuda_problem() {
  cudaFuncAttributes attributes;
  if (const cudaError_t error = cudaFuncGetAttributes(&attributes, gazeops::cuda::probe)) {
    cudaGetLastError();
    return cudaGetErrorString(error);
  }
  return gazeops::cuda::stream_getter() ? nullptr : "torch's CUDA library is not loaded";
}
