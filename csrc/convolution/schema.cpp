// Kernels fill outputs that gazeops/ops has allocated. These are for the CPU only.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(gazeops_kernels, m) {
  m.def(
      "convolution(Tensor x, Tensor weight, Tensor? bias, int stride, int padding, int dilation, Tensor? norm_weight, "
      "Tensor? norm_bias, Tensor? mean, Tensor? var, float eps, Tensor? residual, bool relu, Tensor(a!) out) -> ()");
  m.def(
      "convolution_input_gradient(Tensor grad, Tensor weight, int stride, int padding, int dilation, Tensor(a!) out) "
      "-> ()");
  m.def(
      "convolution_weight_gradient(Tensor grad, Tensor x, int stride, int padding, int dilation, Tensor(a!) out) "
      "-> ()");
  m.def("relayout(Tensor x, bool channels_last, Tensor(a!) out) -> ()");
}
