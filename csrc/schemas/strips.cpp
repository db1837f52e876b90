// Kernels fill outputs that gazeops/ops has allocated. A gate is linear in x, so its forward kernel also gives
// dx, and adds the pooling's gradient on the way if it gets `row_grad` and `col_grad`.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(gazeops_kernels, m) {
  m.def("strip_pool(Tensor x, Tensor(a!) row_out, Tensor(b!) col_out) -> ()");
  m.def("strip_pool_backward(Tensor row_grad, Tensor col_grad, Tensor(a!) out) -> ()");
  m.def(
      "strip_gate(Tensor x, Tensor rows, Tensor cols, bool product, float skip, Tensor? row_grad, "
      "Tensor? col_grad, Tensor(a!) out) -> ()");
  m.def(
      "strip_gate_backward(Tensor grad, Tensor x, Tensor rows, Tensor cols, bool product, Tensor(a!) row_out, "
      "Tensor(b!) col_out) -> ()");
  m.def("strip_relu(Tensor rows, Tensor cols, Tensor(a!) out) -> ()");
  m.def("strip_relu_backward(Tensor grad, Tensor rows, Tensor cols, Tensor(a!) row_out, Tensor(b!) col_out) -> ()");
  m.def("map_gate(Tensor x, Tensor logits, Tensor? row_grad, Tensor? col_grad, Tensor(a!) out) -> ()");
  m.def("map_gate_backward(Tensor grad, Tensor x, Tensor logits, Tensor(a!) out) -> ()");
  // For the CPU only.
  m.def(
      "strip_branch(Tensor strip, Tensor weight, Tensor scale, Tensor shift, bool live, float eps, Tensor? mix, "
      "Tensor? bias, Tensor(a!) out, Tensor(b!) mean, Tensor(c!) variance, Tensor(d!) convolved) -> ()");
  m.def(
      "strip_branch_backward(Tensor grad, Tensor strip, Tensor weight, Tensor scale, Tensor shift, bool live, "
      "float eps, Tensor? mix, Tensor mean, Tensor variance, Tensor convolved, Tensor(a!)? strip_grad, "
      "Tensor(b!)? weight_grad, Tensor(c!)? mix_grad, Tensor(d!) scale_grad, Tensor(e!) shift_grad, "
      "Tensor(f!) bias_grad) -> ()");
  m.def(
      "spnet_gate(Tensor rows, Tensor cols, Tensor weight, Tensor bias, Tensor? x, Tensor(a!) out, "
      "Tensor(b!)? logits) -> ()");
  m.def(
      "spnet_gate_backward(Tensor grad, Tensor rows, Tensor cols, Tensor weight, Tensor? x, Tensor saved, "
      "Tensor(a!) row_grad, Tensor(b!) col_grad, Tensor(c!) weight_grad, Tensor(d!) bias_grad) -> ()");
}
