// Scaled dot-product attention on [B, heads, N, D].
#include "attention/core.h"

namespace gazeops::cpu {
namespace {

Lines heads(const Tensor& t) { return lines_of(t, 1, 2, 3); }

// The mask with the sizes of the scores, and no step along the axes on which it is broadcast.
Lines broadcast(const Tensor& mask, const std::array<int64_t, 4>& scores, const Tensor& q) {
  STD_TORCH_CHECK(mask.dim() == 4, "attn_mask must have 4 dimensions, got ", describe(mask.sizes()));
  Lines lines = heads(mask);
  std::array<int64_t, 4> sizes = scores;
  for (size_t d = 0; Axis* axis : {&lines.batch, &lines.line, &lines.token, &lines.channel}) {
    if (axis->size == 1) sizes[d] = 1, *axis = {scores[d], 0};
    ++d;
  }
  const bool has_own_type = lines.type == ScalarType::Bool || lines.type == ScalarType::Float;
  expect(mask, "attn_mask", sizes, q, has_own_type ? lines.type : q.scalar_type());
  return lines;
}

Attention checked(const Tensor& q, const Tensor& k, const Tensor& v, const std::optional<Tensor>& mask,
                  const Tensor& out, const Tensor& lse, double scale) {
  const auto [b, h, queries, width] = sizes_of<4>(q, "q");
  const int64_t keys = sizes_of<4>(k, "k")[2], v_width = sizes_of<4>(v, "v")[3];
  expect(k, "k", {b, h, keys, width}, q);
  expect(v, "v", {b, h, keys, v_width}, q);
  expect(out, "out", {b, h, queries, v_width}, q);
  expect(lse, "lse", {b, h, queries}, q, ScalarType::Double);
  STD_TORCH_CHECK(queries && keys && width && v_width, "q, k and v must have tokens and channels");
  return {heads(q), heads(k), heads(v), heads(out), heads(lse), float(scale), Pass::kOnly, false,
          mask ? std::optional(broadcast(*mask, {b, h, queries, keys}, q)) : std::nullopt};
}

void forward(Tensor q, Tensor k, Tensor v, std::optional<Tensor> mask, double scale, Tensor out, Tensor lse) {
  const Attention problem = checked(q, k, v, mask, out, lse, scale);
  prefer_huge_pages(out);
  run_forward(problem, {0, q.size(0)});
}

void backward(Tensor grad, Tensor q, Tensor k, Tensor v, std::optional<Tensor> mask, Tensor out, Tensor lse,
              double scale, Tensor dq, Tensor dk, Tensor dv, std::optional<Tensor> dmask) {
  const Attention problem = checked(q, k, v, mask, out, lse, scale);
  const Tensor notes = prepare_gradients(grad, dq, dk, dv, q, k, v, out, lse);
  if (dmask) {
    STD_TORCH_CHECK(mask && problem.mask->type != ScalarType::Bool && mask->size(3) == k.size(2),
                    "dmask must go with an additive attn_mask that has an element for each key");
    expect(*dmask, "dmask", mask->sizes(), *mask);
    prefer_huge_pages(*dmask);
  }
  run_backward({problem, heads(grad), heads(dq), heads(dk), heads(dv), heads(notes),
                dmask ? std::optional(lines_of(*dmask, 1, 3, 2)) : std::nullopt},
               {0, q.size(0)});
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CPU, m) {
  m.impl("attention", TORCH_BOX(&forward));
  m.impl("attention_backward", TORCH_BOX(&backward));
}

}  // namespace gazeops::cpu
