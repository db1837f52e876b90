// Attention over many short lines. Plain attention is one pass over the heads; criss-cross attention is one
// pass over the rows and one over the columns, joined by their log-sum-exps.
#pragma once

#include "cpu/lines.h"

namespace gazeops::cpu {

enum class Pass {
  kOnly,    // these lines hold all of a query's keys
  kFirst,   // another pass follows
  kSecond,  // joins its results to those of the first
};

struct Attention {
  Lines q, k, v, out, lse;
  float scale;
  Pass pass;
  bool skip_self;  // query i does not see key i
};

struct AttentionGradient : Attention {
  Lines grad, dq, dk, dv;
  Lines delta;  // grad . out for each query: the first pass leaves it for the second
};

// Checks the tensors that only backward has, and readies its outputs.
inline void prepare_gradients(const Tensor& grad, const Tensor& dq, const Tensor& dk, const Tensor& dv,
                              const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out) {
  expect(grad, "grad", out.sizes(), q);
  expect(dq, "dq", q.sizes(), q);
  expect(dk, "dk", k.sizes(), q);
  expect(dv, "dv", v.sizes(), q);
  for (const Tensor* t : {&dq, &dk, &dv}) prefer_huge_pages(*t);
}

void run_forward(const Attention& problem, int64_t first_sample, int64_t samples);
void run_backward(const AttentionGradient& problem, int64_t first_sample, int64_t samples);

}  // namespace gazeops::cpu
