// Attention over many short lines. Plain attention is one pass over the heads. Criss-cross attention is one pass over
// the rows and one over the columns, joined by their log-sum-exps, or on small maps one pass over both.
#pragma once

#include "core/lines.h"

namespace gazeops::cpu {

enum class Pass {
  kOnly,     // these lines hold all of a query's keys
  kCrossed,  // they do with the lines across them, in which a query does not see itself
  kFirst,    // another pass follows
  kSecond,   // joins its results to those of the first
};

struct Attention {
  Lines q, k, v, out, lse;
  float scale;
  Pass pass;
  bool skip_self;             // query i does not see key i
  std::optional<Lines> mask;  // only with Pass::kOnly; see mask.h
};

struct AttentionGradient : Attention {
  Lines grad, dq, dk, dv, notes;
  std::optional<Lines> dmask;
};

// Checks the tensors that only backward has, and readies its outputs. Returns room for its notes on each query.
Tensor prepare_gradients(const Tensor& grad, const Tensor& dq, const Tensor& dk, const Tensor& dv, const Tensor& q,
                         const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse);

void run_forward(const Attention& problem, Range samples);
void run_backward(const AttentionGradient& problem, Range samples);
// After both passes: adds the terms that the first left out to dq and dk.
void add_top_keys(const AttentionGradient& first_pass, Range samples);

}  // namespace gazeops::cpu
