// How the work on a batch of lines is cut up, for the caches and for the threads.
#pragma once

#include <functional>
#include <numeric>

#include "core/lines.h"

namespace gazeops::cpu {

constexpr int64_t kBand = 16;  // the floats in a cache line

// Hands out a thread's scratch memory. With no memory, it only adds up the size.
class Scratch {
 public:
  explicit Scratch(float* memory = nullptr) : memory_(memory) {}
  int64_t used() const { return used_; }

  float* floats(int64_t count) {
    float* start = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count, 16);
    return start;
  }
  // Rows are an odd number of cache lines apart, and matrices no multiple of 16, or they would crowd into a few sets.
  Stack stack(int64_t lines, int64_t rows, int64_t columns) {
    const int64_t pitch = columns <= kLanes ? kLanes : round_up(columns, 16) | 16;
    const int64_t step = rows * pitch + (rows % 16 ? 0 : 16);
    return {floats(lines * step), pitch, step};
  }

 private:
  float* memory_;
  int64_t used_ = 0;
};

// What one thread does in one go: a group of lines, or one of the plan's parts of it.
struct Task : Group {
  int64_t index, part;
};

struct Plan {
  // `tensors` are the large ones that a kernel reads or writes, and `widest` the most channels in a product.
  Plan(Range samples, int64_t queries, int64_t keys, int64_t widest, std::initializer_list<const Lines*> tensors,
       bool crossed);

  // Whether the rows and columns of these maps should be taken together: see `crossed`.
  static bool crosses(int64_t samples, int64_t height, int64_t width, int64_t channels);

  int64_t tasks() const { return samples.count * groups * parts; }
  Task task(int64_t index) const;
  bool has_blocks() const { return block < queries; }
  // The queries, keys or channels that fall to a task's part.
  Range part_of(int64_t size, int64_t part) const { return share_of(size, part, parts, kBand); }

  Range samples;
  int64_t queries, keys, widest;  // of a line
  // The lines are the rows of a small map, and a group is all of them, with the columns too. Each tensor is then read
  // or written once, in the order in which it lies.
  bool crossed;
  int64_t all_lines, lines, groups;  // in a sample, in a group, and groups in a sample
  int64_t parts;                     // into which a group is cut, where there are too few for the threads
  int64_t block;                     // queries of a line whose weights are held at once
  int64_t slice;                     // channels that are held at once
  int64_t work;                      // a task's rough cost
};

using TasksOf = std::function<std::vector<int64_t>(int64_t run)>;

// Calls body(run, scratch) for each of the runs into which a plan's tasks are dealt.
void for_each_run(const Plan& plan, int64_t runs, int64_t floats, const std::function<void(int64_t, Scratch)>& body);

// Runs Kernel(problem, plan, scratch).run(task, next) for all tasks. A thread takes a run at a time, and does the tasks
// that tasks_of(run) lists in their order. `next` is the thread's next task, if it is known.
template <typename Kernel, typename Problem>
void run_tasks(const Problem& problem, const Plan& plan, int64_t runs, const TasksOf& tasks_of) {
  Scratch measured;
  Kernel(problem, plan, measured);
  for_each_run(plan, runs, measured.used(), [&](int64_t run, Scratch scratch) {
    Kernel kernel(problem, plan, scratch);
    const std::vector<int64_t> tasks = tasks_of(run);
    for (size_t i = 0; i < tasks.size(); ++i) {
      kernel.run(plan.task(tasks[i]), i + 1 < tasks.size() ? std::optional(plan.task(tasks[i + 1])) : std::nullopt);
    }
  });
}

// The same, in runs of neighbouring tasks.
template <typename Kernel, typename Problem>
void run_tasks(const Problem& problem, const Plan& plan) {
  const int64_t runs = std::min<int64_t>(plan.tasks(), 8 * torch::stable::get_num_threads());
  run_tasks<Kernel>(problem, plan, runs, [&](int64_t run) {
    const Range range = share_of(plan.tasks(), run, runs);
    std::vector<int64_t> tasks(range.count);
    std::iota(tasks.begin(), tasks.end(), range.first);
    return tasks;
  });
}

}  // namespace gazeops::cpu
