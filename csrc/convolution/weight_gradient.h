// A weight gradient is a sum over items (pixels or Winograd's tiles) of outer products: [outs] × [columns], once
// for each of the method's planes. The method packs its items into panels and turns the sums into weights.
#pragma once

#include "convolution/panels.h"
#include "convolution/weights.h"

namespace gazeops::cpu::conv {

// A chunk of items for a range of channels or columns, as [panel][plane][word][kPanel].
struct Panels {
  Word* data;
  Range columns;
  int64_t planes, plane_size;

  Word* at(int plane, int64_t word, uint64_t i) const {
    return data + (i / kPanel * planes + plane) * plane_size + word * kPanel + i % kPanel;
  }
};

// One plane of sums (+)= gradsᵀ · inputs.
template <typename T>
void multiply_panels(const Panels& grads, const Panels& inputs, int plane, int64_t depth, float* sums, int64_t pitch,
                     bool add, Stream& next_grads, Stream& next_inputs) {
  constexpr int kTall = (kPanel - 4) % kRows ? 0 : kPanel - 4;  // rows in tiles of full height
  for (int64_t j = 0; j < inputs.columns.count; j += kPanel) {
    for (int64_t i = 0; i < grads.columns.count; i += kPanel) {
      const Word *left = grads.at(plane, 0, i), *right = inputs.at(plane, 0, j);
      float* out = sums + i * pitch + j;
      if constexpr (kTall > 0) {
        multiply<T, kPanel, kRows>(kTall, left, 1, right, depth, out, pitch, add, next_grads, next_inputs);
      }
      multiply<T, kPanel, 4>(kPanel - kTall, left + kTall, 1, right, depth, out + kTall * pitch, pitch, add, next_grads,
                             next_inputs);
    }
  }
}

// Threads share the gradient out in blocks, or form teams that each sum a range of the items into a gradient of their
// own. Small blocks pack each item more often; teams leave more gradients to add up. Returns the teams and their plan.
inline std::pair<int64_t, Plan> plan_teams(int64_t items, int64_t team_cost, const Side& outs, const Side& columns) {
  const int64_t threads = torch::stable::get_num_threads();
  std::pair best = {int64_t{1}, Plan(outs, columns)};
  float best_time = best.second.time() * items;
  for (int64_t teams = 2; teams <= std::min(threads, items); ++teams) {
    if (threads % teams) continue;
    const Plan plan(outs, columns, teams);
    const float time = plan.time() * (ceil_div(items, teams) + team_cost);
    if (time < best_time) best_time = time, best = {teams, plan};
  }
  return best;
}

// A Method's item covers kPixels of the gradient. Blocks are up to kBlock square, and chunks kDepth words deep.
template <typename T, typename Method>
void sum_outer_products(const Method& method, const Filter& filter) {
  float* out = filter.data;
  constexpr int kPlanes = Method::kPlanes;
  const auto side = [&](int64_t n) {
    return Side{.units = n / kChannelStep, .most = Method::kBlock / kChannelStep, .extra = 0.25};
  };
  constexpr int64_t kTeamCost = 64 * kPerWord<T>;  // in items
  const auto planned = plan_teams(method.items(), kTeamCost, side(filter.outs), side(method.columns()));
  const int64_t teams = planned.first, row = filter.size() / filter.outs;
  const Plan& plan = planned.second;
  const Buffer partial((teams - 1) * filter.size());
  float* others = reinterpret_cast<float*>(partial.data);

  const int64_t height = plan.most_rows() * kChannelStep, width = plan.most_columns() * kChannelStep;
  const int64_t plane_size = Method::kDepth * kPanel + kSkew, panel_size = kPlanes * plane_size;
  const int64_t packed_size = (height + width) / kPanel * panel_size;
  const int64_t sum_plane = kPlanes > 1 ? height * (width + kSkew) + kSkew : 0;  // a single plane is summed in place
  for_each_task(teams * plan.tasks(), kHeavy, packed_size + kPlanes * sum_plane, [&](int64_t task, float* scratch) {
    const int64_t team = task / plan.tasks(), block = task % plan.tasks();
    const Range outs = plan.rows(block) * kChannelStep, ins = plan.columns(block) * kChannelStep;
    const Panels grads = {reinterpret_cast<Word*>(scratch), outs, kPlanes, plane_size};
    const Panels inputs = {grads.data + height / kPanel * panel_size, ins, kPlanes, plane_size};
    float* weights = (team ? others + (team - 1) * filter.size() : out) + outs.first * row;
    float* sums = kPlanes > 1 ? scratch + packed_size : weights + ins.first;
    const int64_t pitch = kPlanes > 1 ? ins.count + kSkew : row;

    const Range own = part_of(method.items(), teams, team);
    const int64_t chunk = round_up(ceil_div(own.count, ceil_div(own.count, Method::kDepth * kPerWord<T>)), kPerWord<T>);
    for (int64_t first = own.first; first < own.end(); first += chunk) {
      const int64_t count = std::min(chunk, own.end() - first), depth = ceil_div(count, kPerWord<T>);
      method.pack({first, count}, grads, inputs);
      // The next chunk's part of each map is fetched meanwhile, unless this block leaves most of it unread.
      const auto stream = [&](const Map<T>& map, int64_t begin, int64_t end, int64_t columns) {
        const int64_t turns = kPlanes * outs.count / kRows * ins.count / kPanel * depth;
        const bool read = end - begin <= 2 * count * Method::kPixels * columns;
        return Stream(map.data + begin, read ? ceil_div((end - begin) * int64_t{sizeof(T)}, turns) : 0);
      };
      const auto begin = method.offsets(first + count), end = method.offsets(first + 2 * count);
      Stream next_grads = stream(method.grad, begin.first, end.first, outs.count);
      Stream next_inputs = stream(method.x, begin.second, end.second, ins.count);
      for (int plane = 0; plane < kPlanes; ++plane) {
        multiply_panels<T>(grads, inputs, plane, depth, sums + plane * sum_plane, pitch, first > own.first, next_grads,
                           next_inputs);
      }
    }
    if constexpr (kPlanes > 1) {
      for (int64_t i = 0; i < outs.count; ++i) {
        method.finish(sums + i * pitch, sum_plane, filter, weights + i * row, ins);
      }
    }
  });

  const bool reorder = kPlanes == 1 && !filter.channels_last;  // what is summed in place is channels_last
  for_each_task(teams > 1 || reorder ? filter.outs : 0, row * teams, reorder * row, [&](int64_t k, float* copy) {
    for (int64_t team = 0; team < teams - 1; ++team) {
      const float* other = others + team * filter.size();
      for (int64_t i = k * row; i < (k + 1) * row; i += kLanes) store(out + i, load(out + i) + load(other + i));
    }
    if (!reorder) return;
    std::copy_n(out + k * row, row, copy);
    for (int64_t in = 0; in < filter.ins; in += kLanes) {
      const auto weights = [&](int64_t tap) { return load(copy + tap * filter.ins + in); };
      write_taps(filter, filter.taps(), out + k * row, in, weights);
    }
  });
}

}  // namespace gazeops::cpu::conv
