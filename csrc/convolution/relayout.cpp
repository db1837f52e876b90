// The copy between NCHW and channels_last, at the edges of a run of convolutions.
#include "core/dense.h"
#include "core/lines.h"

namespace gazeops::cpu {
namespace {

// A sample's pixels as the tokens of one line.
Lines pixels_of(const Tensor& t, bool channels_last) {
  const int64_t channels = t.size(1), pixels = t.size(2) * t.size(3);
  return {t.data_ptr(), t.scalar_type(), {t.size(0), channels * pixels}, {1, 0},
          {pixels, channels_last ? channels : 1}, {channels, channels_last ? 1 : pixels}};
}

void relayout(Tensor x, bool channels_last, Tensor out) {
  const auto sizes = sizes_of<4>(x, "x");
  expect(out, "out", sizes, x);
  STD_TORCH_CHECK(is_dense(out, channels_last), "out must be dense in the format that is asked for");
  if (x.numel() == 0) return;
  const Tensor source = dense(x, !channels_last);
  const Lines from = pixels_of(source, !channels_last), to = pixels_of(out, channels_last);
  // A block stays in the second-level cache, and is long enough both ways for memory to be read in runs.
  constexpr int64_t kPixels = 512, kChannels = 128, kPitch = kChannels + 16;
  const int64_t down = ceil_div(from.token.size, kPixels), across = ceil_div(from.channel.size, kChannels);
  const int64_t work = std::min(from.token.size, kPixels) * std::min(from.channel.size, kChannels);
  for_each_task(sizes[0] * down * across, work, kPixels * kPitch, [&](int64_t task, float* scratch) {
    const Group sample = {task / across / down, 0, 1};
    const Range pixels = share_of(from.token.size, task / across % down, down, 16);
    const Range channels = {task % across * kChannels, kChannels};
    const Stack spare = {scratch, kPitch, 0};
    const Lines here = from.tokens(pixels).channels(channels), there = to.tokens(pixels).channels(channels);
    if (!channels_last) return copy_out(read(here, sample, spare), there, sample);
    const Stack block = place(there, sample, spare);
    copy_in(here, sample, block);
    write(block, there, sample);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CPU, m) { m.impl("relayout", TORCH_BOX(&relayout)); }

}  // namespace gazeops::cpu
