#include "attention/mask.h"

namespace gazeops::cpu {
namespace {

constexpr int64_t kMostTerms = 128;  // that a run adds one after another, which bounds its rounding

GAZEOPS_INLINE Vec addends(const uint8_t* sees) {
#if defined(__AVX512F__)
  const IntVec flags = (IntVec)_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(sees)));
#elif defined(__AVX2__)
  const IntVec flags = (IntVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(sees)));
#else
  const IntVec flags = {sees[0], sees[1], sees[2], sees[3]};
#endif
  return flags == 0 ? splat(-kInfinity) : Vec{};
}

template <typename T>
GAZEOPS_INLINE Vec addends(const T* values) { return load(values); }

// Up to a vector of queries against the vector of keys at `mask`, of which the first `skipped` are done already.
template <typename T>
GAZEOPS_INLINE void add_tile(const T* mask, int64_t stride, int64_t queries, int skipped, Matrix scores) {
  Vec tile[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) tile[i] = i < queries ? addends(mask + i * stride) : Vec{};
  transpose(tile);
#pragma GCC unroll 16
  for (int j = 0; j < kLanes; ++j) {
    if (j >= skipped) store(scores[j], load(scores[j]) + tile[j]);
  }
}

template <typename T>
void add_to_line(const T* mask, Axis query, Axis key, Matrix scores) {
  for (int64_t i = 0; i < query.size; i += kLanes, mask += kLanes * query.stride, scores.data += kLanes) {
    const int64_t queries = std::min<int64_t>(kLanes, query.size - i);
    for (int64_t j = 0; j < key.size; j += kLanes) {
      const int64_t keys = std::min<int64_t>(kLanes, key.size - j);
      if (key.stride == 1 && queries == kLanes && keys == kLanes) {
        const T* below = mask + kLanes * query.stride + j;  // for the next vector of queries
        for (int row = 0; row < kLanes; ++row) __builtin_prefetch(below + row * query.stride);
        add_tile(mask + j, query.stride, kLanes, 0, scores.from_row(j));
        continue;
      }
      // A last tile of adjacent keys overlaps the one before it. Other keys are gathered.
      T gathered[kLanes][kLanes];
      const bool adjacent = key.stride == 1 && key.size >= kLanes;
      const int64_t first = j + keys - kLanes;
      for (int64_t row = 0; !adjacent && row < queries; ++row) {
        for (int64_t column = 0; column < kLanes; ++column) {
          gathered[row][column] = mask[row * query.stride + std::max<int64_t>(first + column, 0) * key.stride];
        }
      }
      add_tile(adjacent ? mask + first : gathered[0], adjacent ? query.stride : kLanes, queries, kLanes - keys,
               scores.from_row(first));
    }
  }
}

}  // namespace

void add_mask(const Lines& mask, const Group& group, Range queries, Stack scores) {
  const auto add = [&]<typename T>(T) {
    const T* data = static_cast<const T*>(mask.data) + group.sample * mask.batch.stride;
    for (int64_t line = 0; line < group.count; ++line) {
      add_to_line(data + (group.first + line) * mask.line.stride + queries.first * mask.token.stride,
                  {queries.count, mask.token.stride}, mask.channel, scores[line]);
    }
  };
  mask.type == ScalarType::Bool ? add(uint8_t{}) : dispatch(mask.type, add);
}

MaskGradient::MaskGradient(const Lines& dmask, const Plan& plan)
    : dmask(dmask),
      plan(plan),
      over_samples(dmask.batch.size < plan.samples.count),
      over_lines(dmask.line.size < plan.all_lines),
      over_queries(dmask.channel.size < plan.queries) {
  const int64_t threads = torch::stable::get_num_threads();
  const int64_t wanted = threads > 1 ? 4 * threads : 1;  // runs
  const int64_t longest = kMostTerms / (over_lines ? plan.lines : 1);
  const int64_t tasks_per_run = std::max<int64_t>(plan.tasks() / wanted, 1);
  // Taking a sample's lines together reads memory in its order, but makes more copies. A large batch can afford them.
  const bool whole_samples = over_samples && plan.samples.count >= 8 * wanted;
  groups_per_run = over_lines ? std::min({plan.groups, tasks_per_run, longest}) : whole_samples ? plan.groups : 1;
  samples_per_run = std::clamp<int64_t>(tasks_per_run / groups_per_run, 1,
                                        !over_samples ? 1 : longest / (over_lines ? groups_per_run : 1));
  sample_runs = ceil_div(plan.samples.count, samples_per_run);
  group_runs = ceil_div(plan.groups, groups_per_run);
  copies = (over_samples ? sample_runs : 1) * (over_lines ? group_runs : 1);
  pitch = over_queries ? plan.parts * kLanes : round_up(plan.queries);  // then each part has a vector of its own
  if (!has_sums()) return;
  const int64_t floats = dmask.batch.size * dmask.line.size * copies * plan.keys * pitch;
  memory = torch::stable::empty({floats}, ScalarType::Float, std::nullopt,
                                torch::stable::Device(torch::headeronly::DeviceType::CPU));
  sums = static_cast<float*>(memory->data_ptr());
  for_each_task(floats / pitch, pitch, 0, [&](int64_t row, float*) { std::fill_n(sums + row * pitch, pitch, 0.f); });
}

std::vector<int64_t> MaskGradient::tasks_of(int64_t run) const {
  const int64_t first_group = run / plan.parts % group_runs * groups_per_run;
  const int64_t first_sample = run / plan.parts / group_runs * samples_per_run;
  std::vector<int64_t> tasks;
  for (int64_t sample = first_sample; sample < std::min(first_sample + samples_per_run, plan.samples.count); ++sample) {
    for (int64_t group = first_group; group < std::min(first_group + groups_per_run, plan.groups); ++group) {
      tasks.push_back((sample * plan.groups + group) * plan.parts + run % plan.parts);
    }
  }
  return tasks;
}

Matrix MaskGradient::sums_of(int64_t slice, int64_t copy) const {
  return {sums + (slice * copies + copy) * plan.keys * pitch, pitch};
}

void MaskGradient::add(const Task& task, Range queries, Stack dscores) const {
  if (!has_sums()) return copy_out(dscores, dmask.channels(queries), task);
  int64_t copy = over_samples ? task.sample / samples_per_run : 0;
  if (over_lines) copy = copy * group_runs + task.first / plan.lines / groups_per_run;
  for (int64_t line = 0; line < task.count; ++line) {
    const int64_t slice = (over_samples ? 0 : task.sample) * dmask.line.size + (over_lines ? 0 : task.first + line);
    const Matrix total = sums_of(slice, copy);
    for (int64_t j = 0, keys = plan.keys; j < keys; ++j) {
      const float* from = dscores[line][j];
      float* to = total[j] + (over_queries ? task.part * kLanes : queries.first);
      if (over_queries) {
        Vec row = {};
        for_each_vector(queries.count, [&](int64_t i, auto n) { row += load(from + i, n); });
        store(to, load(to) + row);
      } else {
        for (int64_t i = 0; i < queries.count; i += kLanes) store(to + i, load(to + i) + load(from + i));
      }
    }
  }
}

void MaskGradient::finish() const {
  if (!has_sums()) return;
  const int64_t bands = ceil_div(plan.keys, kBand), lines = dmask.line.size;
  for_each_task(dmask.batch.size * lines * bands, kBand * pitch * copies, 0, [&](int64_t task, float*) {
    const int64_t slice = task / bands;
    const Range keys = share_of(plan.keys, task % bands, bands, kBand);
    const auto band = [&](int64_t copy) { return sums_of(slice, copy).from_row(keys.first); };
    for (int64_t step = 1; step < copies; step *= 2) {  // in pairs, which loses least to rounding
      for (int64_t copy = 0; copy + step < copies; copy += 2 * step) {
        float *to = band(copy).data, *from = band(copy + step).data;
        for (int64_t i = 0; i < keys.count * pitch; i += kLanes) store(to + i, load(to + i) + load(from + i));
      }
    }
    const Matrix total = band(0);
    for (int64_t j = 0; over_queries && j < keys.count; ++j) {
      Vec row = {};
      for (int64_t i = 0; i < pitch; i += kLanes) row += load(total[j] + i);
      total[j][0] = sum(row);
    }
    copy_out({total.data, pitch, 0}, dmask.tokens(keys), {slice / lines, slice % lines, 1});
  });
}

}  // namespace gazeops::cpu
