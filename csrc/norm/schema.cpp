// BatchNorm with its residual and ReLU. Kernels fill outputs that gazeops/ops has allocated.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(gazeops_kernels, m) {
  m.def(
      "norm_act(Tensor x, Tensor? residual, Tensor weight, Tensor bias, Tensor(a!)? mean, Tensor(b!)? var, "
      "Tensor(c!)? batches, float momentum, float eps, bool relu, Tensor(d!) out, Tensor(e!) moments, "
      "Tensor(f!) mask) -> ()");
  m.def(
      "norm_act_backward(Tensor grad, Tensor x, Tensor? mask, Tensor weight, Tensor mean, Tensor var, float eps, "
      "bool live, Tensor(a!) x_grad, Tensor(b!) weight_grad, Tensor(c!) bias_grad, Tensor(d!)? residual_grad) -> ()");
  // The rest have CUDA kernels only.
  m.def(
      "forked_norm_act_backward(Tensor grad, Tensor second_grad, Tensor x, Tensor? mask, Tensor weight, Tensor mean, "
      "Tensor var, float eps, bool live, Tensor(a!) x_grad, Tensor(b!) weight_grad, Tensor(c!) bias_grad, "
      "Tensor(d!) residual_grad) -> ()");
  m.def(
      "pooled_norm_act(Tensor x, Tensor weight, Tensor bias, Tensor(a!) mean, Tensor(b!) var, Tensor(c!)? batches, "
      "float momentum, float eps, Tensor(d!) out, Tensor(e!) moments, Tensor(f!) mask, Tensor(g!) picked, "
      "Tensor(h!) places) -> ()");
  m.def(
      "pooled_norm_act_backward(Tensor grad, Tensor x, Tensor mask, Tensor picked, Tensor places, Tensor weight, "
      "Tensor mean, Tensor var, float eps, bool live, Tensor(a!) x_grad, Tensor(b!) weight_grad, "
      "Tensor(c!) bias_grad) -> ()");
}
