#include <span>

#include "attention/scores.h"

namespace gazeops::cpu {
namespace {

// A score's gradient is weight * (grad . v - delta), where delta is the weighted mean of grad . v, or grad . out.
// For a key with most of a query's weight, that difference is little but rounding. So such a top key is left out,
// and then gets minus the sum of the others: a softmax's gradients add up to 0.
constexpr float kTopWeight = 0.6f;  // past a half by more than rounding, so a query has at most one

struct Note {
  float delta, total;  // delta is to be divided by `total`, which is 1 but for rounding, or 0 with no key
  float others;
  int32_t top;  // among the first line's keys, or -1
};

// The gradients of all channels of a task's keys, to which each of its blocks adds.
struct KeySums {
  KeySums(const Attention& p, const Plan& plan, Scratch& scratch)
      : dk(scratch.stack(plan.lines, plan.keys, p.k.channel.size)),
        dv(scratch.stack(plan.lines, plan.keys, p.v.channel.size)) {}

  Stack dk, dv;
};

// Where the parts of a group run on different threads, each task leaves its KeySums in `shared`.
struct SplitGradient : AttentionGradient {
  float* shared;
  int64_t floats_per_task;
  const MaskGradient* mask_gradient;  // if it is wanted

  KeySums sums_of(int64_t task, const Plan& plan) const {
    Scratch scratch(shared + task * floats_per_task);
    return {*this, plan, scratch};
  }
};

class Backward : Scorer {
 public:
  Backward(const SplitGradient& p, const Plan& plan, Scratch& scratch)
      : Scorer(p, plan, scratch), p(p), dscores(new_weights(scratch)) {
    if (plan.has_blocks() && plan.parts == 1) sums.emplace(p, plan, scratch);
    result = new_slice(scratch, plan.has_blocks() ? plan.block : std::max(plan.block, plan.keys), plan.widest);
  }

  void run(const Task& current, const std::optional<Task>& next) {
    if (plan.parts > 1) sums = p.sums_of(current.index, plan);
    const Operand q = of_queries(p.q), k = of_keys(p.k), v = of_keys(p.v), grad = of_queries(p.grad);
    const Operand dq = of_queries(p.dq), dk = of_keys(p.dk), dv = of_keys(p.dv);
    const Operand lse = of_queries(p.lse), notes = of_queries(p.notes);
    const Operand out = p.pass == Pass::kFirst ? of_queries(p.out) : Operand{};
    const Operands all = {q, k, lse, notes, grad, v, out, dv, dq, dk};
    for_each_block(current, next, [&] {
      if (p.pass == Pass::kOnly) fetch_early(5, all);
      score(p);
      for_each_line([&](const Line& line) { rough() ? weigh<true>(line) : weigh<false>(line); });
      for_each_slice(v_width, {grad, v, out, dv}, all, [&](Range slice) {
        const PerLine g = take(grad, slice, query_room);
        if (out.tensor) add_to_deltas(g, take(out, slice, result), slice);
        correlate(g, take(v, slice, v_room), slice, turned, dscores);
        give_to_keys(scores, g, slice, 1, &KeySums::dv, dv);
      });
      if (p.pass == Pass::kOnly || plan.crossed) for_each_line([&](const Line& line) { find_deltas(line); });
      for_each_line([&](const Line& line) { softmax_backward(line); });
      if (p.mask_gradient) p.mask_gradient->add(task, queries, dscores.along);
      for_each_slice(width, {q, k, dq, dk}, {}, [&](Range slice) {
        const PerLine key_slice = take(k, slice, k_room);
        give(dq, slice, result, p.pass == Pass::kSecond, [&](Stack to, bool add) {
          if (2 * slice.count > kLanes || plan.crossed) {
            return weighted_sums(dscores, true, key_slice, slice, to, p.scale, add);
          }
          for_each_line([&](const Line& line) {  // so few channels would leave half of the lanes empty
            multiply(slice.count, line.queries, line.keys, transposed(key_slice[line]), dscores[line], turned,
                     {.scale = p.scale});
            transpose(turned, slice.count, line.queries, to[line.index]);
          });
        });
        give_to_keys(dscores, take(q, slice, query_room), slice, p.scale, &KeySums::dk, dk);
      });
    });
  }

 private:
  PerQuery<Note> notes_of(const Line& line) const { return per_query<Note>(p.notes, task, line, queries.first); }

  void give_to_keys(PerLine weights, PerLine x, Range slice, float scale, Stack KeySums::*which, Operand to) {
    const auto make = [&](Stack room, bool add) { weighted_sums(weights, false, x, slice, room, scale, add); };
    if (!sums) return give(to, slice, result, p.pass == Pass::kSecond, make);
    Stack room = *sums.*which;
    room.data += slice.first;
    make(room, !is_first);
    if (is_last && plan.parts == 1) copy_out(room, window(to, slice), task, p.pass == Pass::kSecond);
  }

  // Turns scores into weights.
  template <bool Rough>
  void weigh(const Line& line) const {
    const auto lse = per_query<LogSumExp>(p.lse, task, line, queries.first);
    float *peaks = numbers[line][0], *factors = numbers[line][1];
    const int64_t count = line.queries;
    for (int64_t i = 0; i < round_up(count); ++i) {
      const LogSumExp found = i < count ? lse[i] : LogSumExp{0, 1};
      peaks[i] = found.peak, factors[i] = found.total;
    }
    for (int64_t i = 0; i < count; i += kLanes) store(factors + i, inverse_or_zero(load(factors + i)));
    for (int64_t j = 0; j < line.keys; ++j) {
      float* s = scores[line][j];
      for (int64_t i = 0; i < count; i += kLanes) {
        store(s + i, exp<Rough>(load(s + i) - load(peaks + i)) * load(factors + i));
      }
    }
  }

  // Over two passes, delta comes from the stored output.
  void add_to_deltas(PerLine grad, PerLine out, Range slice) const {
    for_each_line([&](const Line& line) {
      const auto notes = notes_of(line);
      for (int64_t i = 0; i < line.queries; ++i) {
        const float *a = grad[line][i], *b = out[line][i];
        Vec total = {};
        for (int64_t c = 0; c < slice.count; c += kLanes) total += load(a + c) * load(b + c);
        notes[i].delta = sum(total) + (slice.first > 0 ? notes[i].delta : 0);
        notes[i].total = 1;
      }
    });
  }

  // With all keys at hand, it comes from them: no read of the output, and none of its rounding.
  void find_deltas(const Line& line) const {
    const auto notes = notes_of(line);
    const Matrix s = scores[line], ds = dscores[line];
    for (int64_t i = 0; i < line.queries; i += kLanes) {
      const Vec total = sum_over(line.keys, [=](int64_t j) { return load(s[j] + i); });
      const Vec delta = sum_over(line.keys, [=](int64_t j) { return load(s[j] + i) * load(ds[j] + i); });
      for (int64_t j = 0; j < std::min<int64_t>(kLanes, line.queries - i); ++j) {
        Note& note = notes[i + j];
        note.delta = delta[j] + (line.across ? note.delta : 0);
        note.total = total[j] + (line.across ? note.total : 0);
      }
    }
  }

  // Turns the weights' gradients into the scores'.
  void softmax_backward(const Line& line) const {
    const auto notes = notes_of(line);
    const Matrix s = scores[line], ds = dscores[line];
    const bool joins = follows(p, line), is_final = ends(p, line);
    float* deltas = numbers[line][0];
    for (int64_t i = 0; i < line.queries; ++i) deltas[i] = notes[i].total == 0 ? 0 : notes[i].delta / notes[i].total;
    for (int64_t i = 0; i < line.queries; i += kLanes) {
      const Vec delta = load(deltas + i);
      IntVec top = IntVec{} - 1;
      const Vec others = sum_over(line.keys, [&](int64_t j) {
        const Vec weight = load(s[j] + i);
        const Vec gradient = weight > kTopWeight ? Vec{} : weight * (load(ds[j] + i) - delta);
        top = weight > kTopWeight ? IntVec{} + int32_t(j) : top;
        store(ds[j] + i, gradient);
        return gradient;
      });
      for (int64_t j = 0; j < std::min<int64_t>(kLanes, line.queries - i); ++j) {
        Note& note = notes[i + j];
        note.others = others[j] + (joins ? note.others : 0);
        if (!is_final) note.top = top[j];
        if (is_final && top[j] >= 0) ds[top[j]][i + j] = -note.others;
        if (line.across && note.top >= 0) dscores.along[i + j][note.top][line.index] = -note.others;
      }
    }
  }

  const SplitGradient& p;
  const PerLine dscores;
  std::optional<KeySums> sums;
  Stack result;
};

GAZEOPS_INLINE void add_row(float* to, float factor, const float* from, int64_t channels) {
  for (int64_t c = 0; c < channels; c += kLanes) store(to + c, load(to + c) + factor * load(from + c));
}

// Adds up the parts' KeySums. Each part takes a share of the keys.
struct JoinParts {
  JoinParts(const SplitGradient& p, const Plan& plan, Scratch&) : p(p), plan(plan) {}

  void run(const Task& task, const std::optional<Task>&) const {
    const Range keys = plan.part_of(plan.keys, task.part);
    for (const auto& [which, to] : {std::pair{&KeySums::dk, p.dk}, std::pair{&KeySums::dv, p.dv}}) {
      Stack total = p.sums_of(task.index - task.part, plan).*which;
      total.data += keys.first * total.pitch;
      for (int64_t line = 0; line < task.count; ++line) {
        for (int64_t part = 1; part < plan.parts; ++part) {
          for (int64_t i = 0; i < keys.count; ++i) {
            add_row(total[line][i], 1, total[line][i] + part * p.floats_per_task, to.channel.size);
          }
        }
      }
      copy_out(total, to.tokens(keys), task, p.pass == Pass::kSecond);
    }
  }

  const SplitGradient& p;
  const Plan& plan;
};

// Adds the terms of one line's top keys to dq and dk. V is a Vec of adjacent channels, or a float of one.
template <typename T, typename V>
void add_top_keys(const AttentionGradient& p, const Group& group, float* scratch) {
  constexpr int64_t kStep = sizeof(V) / sizeof(float);
  const int64_t length = p.q.token.size;
  const auto notes = per_query<Note>(p.notes, group, {});
  V* sums = reinterpret_cast<V*>(scratch);  // for each key, so that its gradient is rounded once
  int32_t* found = reinterpret_cast<int32_t*>(sums + length);
  int64_t count = 0;
  for (int64_t i = 0; i < length; ++i) sums[i] = V{}, found[count] = i, count += notes[i].top >= 0;
  for (int64_t c = 0; count > 0 && c < p.q.channel.size; c += kStep) {
    const auto channel = [&](const Lines& t) { return per_query<T>(t.channels({c, 1}), group, {}); };
    const auto get = [n = p.q.channel.size - c](T& x) -> V {
      if constexpr (kStep == 1) return x; else return load(&x, n);
    };
    const auto add = [&, n = p.q.channel.size - c](T& x, V term) {
      if constexpr (kStep == 1) x = get(x) + term; else store(&x, get(x) + term, n);
    };
    const auto q = channel(p.q), k = channel(p.k), dq = channel(p.dq), dk = channel(p.dk);
    for (int64_t i : std::span(found, count)) {
      const float gradient = -notes[i].others * p.scale;
      add(dq[i], gradient * get(k[notes[i].top]));
      sums[notes[i].top] += gradient * get(q[i]);
    }
    for (int64_t i : std::span(found, count)) add(dk[notes[i].top], std::exchange(sums[notes[i].top], V{}));
  }
}

}  // namespace

Tensor prepare_gradients(const Tensor& grad, const Tensor& dq, const Tensor& dk, const Tensor& dv, const Tensor& q,
                         const Tensor& k, const Tensor& v, const Tensor& out, const Tensor& lse) {
  expect(grad, "grad", out.sizes(), q);
  expect(dq, "dq", q.sizes(), q);
  expect(dk, "dk", k.sizes(), q);
  expect(dv, "dv", v.sizes(), q);
  for (const Tensor* t : {&dq, &dk, &dv}) prefer_huge_pages(*t);
  static_assert(sizeof(Note) == 16, "the size of the dtype below");
  return torch::stable::new_empty(lse, lse.sizes(), ScalarType::ComplexDouble);
}

void run_backward(const AttentionGradient& p, Range samples) {
  if (samples.count * p.q.line.size == 0) return;
  const Plan plan = plan_of(p, samples, p.grad);
  std::optional<MaskGradient> mask_gradient;
  SplitGradient split = {p, nullptr, 0, p.dmask ? &mask_gradient.emplace(*p.dmask, plan) : nullptr};
  std::optional<Tensor> shared;
  if (plan.parts > 1) {
    Scratch measured;
    KeySums(p, plan, measured);
    shared = torch::stable::empty({plan.tasks() * measured.used()}, ScalarType::Float, std::nullopt,
                                  torch::stable::Device(torch::headeronly::DeviceType::CPU));
    split.shared = static_cast<float*>(shared->data_ptr()), split.floats_per_task = measured.used();
  }
  if (mask_gradient && mask_gradient->has_sums()) {
    run_tasks<Backward>(split, plan, mask_gradient->runs(), [&](int64_t run) { return mask_gradient->tasks_of(run); });
    mask_gradient->finish();
  } else {
    run_tasks<Backward>(split, plan);
  }
  if (plan.parts > 1) run_tasks<JoinParts>(split, plan);
}

void add_top_keys(const AttentionGradient& p, Range samples) {
  const int64_t lines = p.q.line.size, length = p.q.token.size, floats = (kLanes + 1) * length;
  const auto dense = [](const Lines& t) { return t.channel.stride == 1; };
  const bool adjacent = dense(p.q) && dense(p.k) && dense(p.dq) && dense(p.dk);
  dispatch(p.q.type, [&]<typename T>(T) {
    const auto add = adjacent ? add_top_keys<T, Vec> : add_top_keys<T, float>;
    for_each_task(samples.count * lines, length * p.q.channel.size, floats, [&](int64_t i, float* scratch) {
      add(p, {samples.first + i / lines, i % lines, 1}, scratch);
    });
  });
}

}  // namespace gazeops::cpu
