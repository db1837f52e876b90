// What is added to the scores, and its gradient. Both may be broadcast along any axis, and neither is ever expanded.
#pragma once

#include "attention/plan.h"

namespace gazeops::cpu {

// scores[line][key][query] += mask. The mask's tokens are the queries, and its channels the keys. False is -inf.
void add_mask(const Lines& mask, const Group& group, Range queries, Stack scores);

// Sums the scores' gradients over the axes on which `dmask` has size 1. Its tokens are the keys, and its channels the
// queries. Tasks that add to the same elements are dealt into runs. A run is done in order by one thread and has its
// own copy of those sums, so the result does not depend on which thread takes it.
class MaskGradient {
 public:
  MaskGradient(const Lines& dmask, const Plan& plan);

  bool has_sums() const { return over_samples || over_lines || over_queries; }
  int64_t runs() const { return sample_runs * group_runs * plan.parts; }
  std::vector<int64_t> tasks_of(int64_t run) const;

  void add(const Task& task, Range queries, Stack dscores) const;
  void finish() const;  // after the last add

 private:
  Matrix sums_of(int64_t slice, int64_t copy) const;

  const Lines dmask;
  const Plan& plan;
  const bool over_samples, over_lines, over_queries;
  int64_t samples_per_run, groups_per_run, sample_runs, group_runs;
  int64_t copies, pitch;  // of the sums for one [key, query] slice of dmask
  std::optional<Tensor> memory;
  float* sums = nullptr;
};

}  // namespace gazeops::cpu
