// Kernels fill outputs that gazeops/ops has allocated. The Triton launchers have the same signatures.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(gazeops_kernels, m) {
  m.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float scale, Tensor(a!) out, Tensor(b!) lse) -> ()");
  m.def(
      "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor out, Tensor lse, "
      "float scale, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, Tensor(d!)? dmask) -> ()");
  // For CUDA only. With room for the columns' partial results, these are criss-cross attention.
  m.def(
      "line_attention(Tensor q, Tensor k, Tensor v, float scale, Tensor(a!) out, Tensor(b!) lse, "
      "Tensor(c!)? partial) -> ()");
  m.def(
      "line_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, float scale, "
      "Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, Tensor(d!)? statistics, Tensor(e!)? partial_dq, "
      "Tensor(f!)? partial_dk, Tensor(g!)? partial_dv) -> ()");
}
