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
}
