// What forward and backward share. Queries lie across the lanes of the scores, so softmax sums only whole vectors.
#pragma once

#include "attention/block.h"
#include "attention/core.h"
#include "attention/mask.h"

namespace gazeops::cpu {

// Folds step(total, key) over the keys in four chains, which hides latency and loses less to rounding.
template <typename Step, typename Join>
GAZEOPS_INLINE Vec fold(int64_t keys, Vec start, const Step& step, const Join& join) {
  Vec a = start, b = start, c = start, d = start;
  int64_t j = 0;
  for (; j + 4 <= keys; j += 4) a = step(a, j), b = step(b, j + 1), c = step(c, j + 2), d = step(d, j + 3);
  for (; j < keys; ++j) a = step(a, j);
  return join(join(a, b), join(c, d));
}

template <typename Term>
GAZEOPS_INLINE Vec sum_over(int64_t keys, const Term& term) {
  return fold(keys, Vec{}, [&](Vec total, int64_t j) { return total + term(j); }, std::plus{});
}

// A query's log-sum-exp is peak + log(total), and its place in `lse` holds the two terms. Their sum would lose the
// second beside a mask's huge negative numbers.
struct LogSumExp {
  float peak, total;  // total is 0 if the query sees no key
};

GAZEOPS_INLINE Vec inverse_or_zero(Vec total) { return total == 0 ? Vec{} : 1.f / total; }

// One T for each query of a line.
template <typename T>
struct PerQuery {
  T* data;
  int64_t stride;

  T& operator[](int64_t i) const { return data[i * stride]; }
};

template <typename T>
PerQuery<T> per_query(const Lines& t, const Group& group, const Line& line, int64_t first = 0) {
  T* data = static_cast<T*>(t.data) + group.sample * t.batch.stride;
  if (line.across) return {data + line.index * t.token.stride, t.line.stride};
  return {data + (group.first + line.index) * t.line.stride + first * t.token.stride, t.token.stride};
}

// What forward and backward both hold and do.
class Scorer : protected Block {
 protected:
  Scorer(const Attention& p, const Plan& plan, Scratch& scratch)
      : Block(plan, p.q.type, scratch),
        width{0, p.q.channel.size},
        v_width{0, p.v.channel.size},
        v_room(new_slice(scratch, plan.keys, plan.widest)),
        k_room(plan.has_blocks() ? new_slice(scratch, plan.keys, width.count) : v_room),  // blocks hold on to both
        query_room(new_slice(scratch, plan.block, plan.widest)),
        turned(new_turned(scratch)),
        scores(new_weights(scratch)),
        numbers(new_weights(scratch, 2)) {}

  void score(const Attention& p) {
    // On products this thin, PyTorch sums pairwise, and would err a third as much as one chain of float32.
    const bool thin = p.pass == Pass::kOnly && p.q.type == ScalarType::Float && (plan.queries < 4 || plan.keys < 12);
    const Precision usual = std::exchange(precision, thin ? Precision::kFloat64 : precision);
    const Operand q = of_queries(p.q), k = of_keys(p.k);
    for_each_slice(width, {q, k}, {}, [&](Range slice) {
      correlate(take(q, slice, query_room), take(k, slice, k_room), slice, turned, scores, p.scale);
    });
    precision = usual;
    if (p.mask) add_mask(*p.mask, task, queries, scores.along);
    for_each_line([&](const Line& line) {
      if (!p.skip_self && !line.across) return;
      for (int64_t i = 0; i < line.queries; ++i) scores[line][queries.first + i][i] = -kInfinity;
    });
  }

  bool rough() const { return precision == Precision::kBFloat16; }

  // Whether a line's queries have met other keys before its own, and whether they meet none after them.
  static bool follows(const Attention& p, const Line& line) { return p.pass == Pass::kSecond || line.across; }
  static bool ends(const Attention& p, const Line& line) { return p.pass == Pass::kOnly || follows(p, line); }

  const Range width, v_width;
  const Stack v_room, k_room, query_room;
  const Matrix turned;
  const PerLine scores, numbers;  // two numbers for each query
};

inline Plan plan_of(const Attention& p, Range samples, const Lines& other) {
  const int64_t widest = std::max(p.q.channel.size, p.v.channel.size);
  return {samples, p.q.token.size, p.k.token.size, widest, {&p.q, &p.k, &p.v, &other}, p.pass == Pass::kCrossed};
}

}  // namespace gazeops::cpu
