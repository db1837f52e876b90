#include "attention/scores.h"

namespace gazeops::cpu {
namespace {

class Forward : Scorer {
 public:
  Forward(const Attention& p, const Plan& plan, Scratch& scratch) : Scorer(p, plan, scratch), p(p) {}

  void run(const Task& current, const std::optional<Task>& next) {
    for_each_block(current, next, [&] {
      const Operand v = of_keys(p.v), out = of_queries(p.out);
      const Operands all = {of_queries(p.q), of_keys(p.k), of_queries(p.lse), v, out};
      if (p.pass == Pass::kOnly) fetch_early(2, all);
      score(p);
      for_each_line([&](const Line& line) { rough() ? softmax<true>(line) : softmax<false>(line); });
      for_each_slice(v_width, {v, out}, all, [&](Range slice) {
        const PerLine values = take(v, slice, v_room);
        const Stack sums = (p.pass == Pass::kSecond ? read : place)(window(out, slice), task, query_room);
        for_each_line([&](const Line& line) {
          const bool add = follows(p, line);
          multiply(line.queries, slice.count, line.keys, transposed(scores[line]), values[line],
                   by_token(sums)[line],
                   {.add = add, .row_scale = numbers[line][0], .keep = add ? numbers[line][1] : nullptr});
        });
        write(sums, window(out, slice), task);
      });
    });
  }

 private:
  // Leaves weights that are not yet divided by their total, and in `numbers` the factors for their weighted sum and
  // for the output of earlier keys.
  template <bool Rough>
  void softmax(const Line& line) const {
    const auto lse = per_query<LogSumExp>(p.lse, task, line, queries.first);
    float *peaks = numbers[line][0], *totals = numbers[line][1];
    const bool joins = follows(p, line);
    for (int64_t i = 0; joins && i < round_up(line.queries); ++i) {
      const LogSumExp before = i < line.queries ? lse[i] : LogSumExp{0, 1};
      peaks[i] = before.peak, totals[i] = before.total;
    }
    for (int64_t i = 0; i < line.queries; i += kLanes) {
      const Matrix s = {scores[line].data + i, scores[line].pitch};
      const Vec before = joins ? load(peaks + i) : splat(std::numeric_limits<float>::lowest());  // -inf would give NaN
      const Vec peak = fold(line.keys, before, [=](Vec top, int64_t j) { return max(load(s[j]), top); }, max);
      const Vec share = joins ? load(totals + i) * exp(before - peak) : Vec{};
      const Vec total = share + sum_over(line.keys, [=](int64_t j) {
        const Vec weight = exp<Rough>(load(s[j]) - peak);
        store(s[j], weight);
        return weight;
      });
      store(peaks + i, inverse_or_zero(total));
      store(totals + i, total == 0 ? Vec{} : share / total);
      for (int64_t j = 0; j < std::min<int64_t>(kLanes, line.queries - i); ++j) lse[i + j] = {peak[j], total[j]};
    }
  }

  const Attention& p;
};

}  // namespace

void run_forward(const Attention& p, Range samples) {
  if (samples.count * p.q.line.size > 0) run_tasks<Forward>(p, plan_of(p, samples, p.out));
}

}  // namespace gazeops::cpu
