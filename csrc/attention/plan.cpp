#include "attention/plan.h"

namespace gazeops::cpu {
namespace {

// What a thread aims to hold at most, in floats.
constexpr int64_t kBlockWeights = 64 << 10, kMapWeights = 160 << 10, kSliceFloats = 64 << 10;
constexpr int64_t kSmallWork = 1 << 15;  // less than this is not worth another thread

int64_t work_per_line(int64_t queries, int64_t keys, int64_t channels) {
  return (queries + kLanes) * keys * (channels + kLanes) / 8;
}

// The size of the fewest equal pieces, of at most `most`, that make up `size`.
int64_t evenly(int64_t size, int64_t most) { return ceil_div(size, ceil_div(size, most)); }

// Into how many parts to cut each of some equal groups. Three long heads on two threads would leave one of them idle
// half of the time, and six halves do not.
int64_t parts_to_fill(int64_t threads, int64_t groups, int64_t queries) {
  const bool uneven = queries >= 128 && 6 * round_up(groups, threads) > 7 * groups;
  return uneven && 2 * groups > threads ? std::min<int64_t>(threads / std::gcd(threads, groups), 4) : threads / groups;
}

}  // namespace

bool Plan::crosses(int64_t samples, int64_t height, int64_t width, int64_t channels) {
  if (height == 1 || height * width * (round_up(height) + round_up(width)) > kMapWeights) return false;
  // A thread takes a whole map, so at most a quarter of the threads' time may go to waiting for the last ones.
  const bool fills_threads = 4 * samples >= 3 * round_up(samples, torch::stable::get_num_threads());
  return fills_threads || height * work_per_line(width, width, channels) < kSmallWork;
}

Plan::Plan(Range samples, int64_t queries, int64_t keys, int64_t widest, std::initializer_list<const Lines*> tensors,
           bool crossed)
    : samples(samples), queries(queries), keys(keys), widest(widest), crossed(crossed) {
  const int64_t threads = torch::stable::get_num_threads();
  all_lines = (*tensors.begin())->line.size;
  if (crossed) {
    lines = all_lines;
  } else if (std::any_of(tensors.begin(), tensors.end(), [](const Lines* t) { return t->interleaved(); })) {
    lines = std::min(all_lines, kBand);
  } else {
    // Short lines go several at a time, and more of them where that makes longer runs of memory.
    const int64_t weights = (*tensors.begin())->channel.stride == 1 ? 4 << 10 : 32 << 10;
    const int64_t most = std::min(weights / (keys * round_up(queries)), samples.count * all_lines / (4 * threads));
    lines = evenly(all_lines, std::clamp<int64_t>(most, 1, kBand));
  }
  groups = ceil_div(all_lines, lines);
  work = lines * work_per_line(queries, keys, widest);
  const int64_t most_parts = crossed ? 1 : std::min(ceil_div(queries, kBand), ceil_div(work, kSmallWork));
  parts = std::clamp<int64_t>(parts_to_fill(threads, samples.count * groups, queries), 1, most_parts);
  work /= parts;

  // Weights that are no larger than a line's values are held whole.
  const int64_t longest = part_of(queries, 0).count;
  const int64_t most = crossed ? queries : std::max({4 * kBand, widest, kBlockWeights / keys});
  block = longest <= most ? longest : round_up(evenly(longest, most));
  // Blocks share their keys, so those are held with all of their channels.
  slice = block < longest ? widest : lines * std::max(block, keys) * 64 <= kSliceFloats ? 64 : 32;
  slice = std::min(slice, widest);
}

Task Plan::task(int64_t index) const {
  const int64_t group = index / parts, first = group % groups * lines;
  return {{samples.first + group / groups, first, std::min(lines, all_lines - first)}, index, index % parts};
}

void for_each_run(const Plan& plan, int64_t runs, int64_t floats, const std::function<void(int64_t, Scratch)>& body) {
  for_each_task(runs, plan.work * plan.tasks() / runs, floats, [&](int64_t turn, float* memory) {
    // Neighbouring runs may share the cache lines at their edge, so all even ones go before the odd ones.
    const int64_t evens = ceil_div(runs, 2), run = turn < evens ? 2 * turn : 2 * (turn - evens) + 1;
    body(run, Scratch(memory));
  });
}

}  // namespace gazeops::cpu
