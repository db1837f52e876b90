// Kernels fill outputs that gazeops/ops has allocated. The Triton launchers have the same signatures.
#include <torch/csrc/stable/library.h>

STABLE_TORCH_LIBRARY_FRAGMENT(gazeops_kernels, m) {
  m.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? attn_mask, float scale, Tensor(a!) out, Tensor(b!) lse) -> ()");
  m.def(
      "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor out, Tensor lse, "
      "float scale, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv, Tensor(d!)? dmask) -> ()");
}
