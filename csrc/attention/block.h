// The two products that attention, affinity and aggregation are made of. A thread holds the weights of a block of
// queries, as one [key, query] matrix for each line, and slices of channels stream past them through scratch memory.
#pragma once

#include "attention/plan.h"
#include "core/tile.h"

namespace gazeops::cpu {

// One line of a block.
struct Line {
  bool across;  // a column of a crossed group
  int64_t index, keys, queries;
};

// A matrix for each line.
struct PerLine {
  Stack along, across;

  Matrix operator[](const Line& line) const { return (line.across ? across : along)[line.index]; }
};

// [token, channel] matrices. A crossed group's columns lie across the memory of its rows.
inline PerLine by_token(Stack s) { return {s, {s.data, s.step, s.pitch}}; }

// A tensor, with whether its tokens are the block's queries or its keys. Lists of them may hold empty ones.
struct Operand {
  const Lines* tensor;
  bool of_queries;
};
inline Operand of_queries(const Lines& t) { return {&t, true}; }
inline Operand of_keys(const Lines& t) { return {&t, false}; }
using Operands = std::initializer_list<Operand>;

class Block {
 protected:
  Block(const Plan& plan, ScalarType type, Scratch& scratch)
      : plan(plan), precision(type == ScalarType::BFloat16 ? Precision::kBFloat16 : Precision::kFloat32) {
    // Enough for a slice of four tensors, some of whose runs straddle cache lines.
    const int64_t tokens = plan.lines * std::max(plan.block, plan.keys);
    list_size_ = std::min<int64_t>(6 * tokens * ceil_div(plan.slice, kBand), 24 << 10);
    list_ = reinterpret_cast<const char**>(scratch.floats(list_size_ * sizeof(char*) / sizeof(float)));
    wanted_ = {list_, list_};
  }

  // Room for a slice of some tokens of each line, and for weights or `rows` numbers for each query.
  Stack new_slice(Scratch& scratch, int64_t tokens, int64_t channels) const {
    return scratch.stack(plan.lines, tokens, std::min(channels, plan.slice));
  }
  PerLine new_weights(Scratch& scratch, int64_t rows = 0) const {
    return {scratch.stack(plan.lines, rows ? rows : plan.keys, plan.block),
            scratch.stack(plan.crossed ? plan.keys : 0, rows ? rows : plan.lines, plan.lines)};
  }
  Matrix new_turned(Scratch& scratch) const {
    return scratch.stack(1, plan.slice, std::max(plan.block, plan.crossed ? plan.lines : 0))[0];
  }

  // Calls body() on each block of a task's queries.
  template <typename Body>
  void for_each_block(const Task& current, const std::optional<Task>& next, const Body& body) {
    task = current;
    const Range all = plan.part_of(plan.queries, task.part);
    keys = {0, plan.keys};
    for (int64_t done = 0; done < all.count; done += plan.block) {
      queries = {all.first + done, std::min(plan.block, all.count - done)};
      is_first = done == 0, is_last = done + plan.block >= all.count;
      upcoming = is_last ? next : std::nullopt;
      body();
    }
  }

  template <typename Body>
  void for_each_line(const Body& body) const {
    for (int64_t i = 0; i < task.count; ++i) body(Line{false, i, keys.count, queries.count});
    for (int64_t i = 0; plan.crossed && i < keys.count; ++i) body(Line{true, i, task.count, task.count});
  }

  // Calls body(slice) on the slices of some channels. Meanwhile its products fetch the next slice of the operands
  // in `now`, and at last the first slice of those in `then`, for the thread's next task.
  template <typename Body>
  void for_each_slice(Range channels, Operands now, Operands then, const Body& body) {
    for (int64_t first = channels.first, end = first + channels.count; first < end; first += plan.slice) {
      if (first + plan.slice < end) {
        wanted_ = {list_, list_};
        for (Operand x : now) {
          if (x.tensor) fetch(window(x, {first + plan.slice, plan.slice}), task);
        }
      } else if (then.size() && !fetches_early_) {
        fetch_upcoming(then);
      }
      body(Range{first, std::min(plan.slice, end - first)});
    }
  }

  // Short heads have little arithmetic for their bytes, so all of a task's `products` share in fetching the next one.
  void fetch_early(int64_t products, Operands then) {
    fetches_early_ = plan.slice == plan.widest && plan.keys * plan.queries <= kShortWeights;
    if (!fetches_early_) return;
    fetch_upcoming(then);
    const int64_t tile = tile_rows(kTileVectors) * kTileVectors * kLanes;
    const int64_t tiles = products * task.count * queries.count * std::min(keys.count, plan.widest) / tile;
    wanted_.most_per_tile = (wanted_.end - wanted_.next) / std::max<int64_t>(tiles, 1) + 1;
  }

  void fetch_upcoming(Operands operands) {
    if (!upcoming) return;
    wanted_ = {list_, list_};
    for (Operand x : operands) {
      if (x.tensor) fetch(x.tensor->channels({0, plan.slice}), *upcoming);
    }
  }
  void fetch(const Lines& t, const Group& group) { want(t, group, wanted_, list_ + list_size_); }
  Lines window(Operand x, Range slice) const { return x.tensor->tokens(x.of_queries ? queries : keys).channels(slice); }

  // A slice of an input, where it lies or else in `room`. Keys that the last block left there are not read again.
  PerLine take(Operand x, Range slice, Stack room) const {
    Lines from = window(x, slice);
    from.needs_copy = plan.crossed || plan.has_blocks();  // for many uses, a copy that suits the cache pays
    return by_token((x.of_queries || is_first ? read : place)(from, task, room));
  }

  // Calls make(where, add) for a slice of a result, which is to replace what is there or be added to it.
  template <typename Make>
  void give(Operand x, Range slice, Stack room, bool add, const Make& make) {
    const Lines to = window(x, slice);
    make(place(to, task, room), add && in_place(to));
    write(room, to, task, add);
  }

  void multiply(int64_t m, int64_t n, int64_t k, Left a, Matrix b, Matrix c, const Blend& blend) {
    matmul(m, n, k, a, b, c, blend, precision, &wanted_);
  }

  // Adds a slice's share to dots[key][query] = scale * b[key] . a[query].
  void correlate(PerLine a, PerLine b, Range slice, Matrix turned, PerLine dots, float scale = 1) {
    for_each_line([&](const Line& line) {
      transpose(a[line], line.queries, slice.count, turned);
      multiply(line.keys, line.queries, slice.count, b[line], turned, dots[line],
               {.scale = scale, .add = slice.first > 0});
    });
  }

  // sums[key] = scale * sum of weights[key][query] * x[query], or with keys and queries exchanged.
  void weighted_sums(PerLine weights, bool to_queries, PerLine x, Range slice, Stack sums, float scale = 1,
                     bool add = false) {
    for_each_line([&](const Line& line) {
      const Left left = to_queries ? transposed(weights[line]) : weights[line];
      multiply(to_queries ? line.queries : line.keys, slice.count, to_queries ? line.keys : line.queries, left, x[line],
               by_token(sums)[line], {.scale = scale, .add = add || line.across});
    });
  }

  const Plan& plan;
  Precision precision;
  Task task;
  std::optional<Task> upcoming;
  Range queries, keys;
  bool is_first, is_last;  // of the task's blocks

 private:
  static constexpr int64_t kShortWeights = 80 * 80;

  bool fetches_early_ = false;
  Wanted wanted_ = {};
  const char** list_;
  int64_t list_size_;
};

}  // namespace gazeops::cpu
