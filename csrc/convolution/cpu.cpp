// The convolution kernels' entry points: checks, and the choice of method.
#include "convolution/problem.h"

#include <cmath>
#include <vector>

#include "core/dense.h"
#include "core/tile.h"

namespace gazeops::cpu::conv {
namespace {

using Optional = std::optional<Tensor>;

// The input `x`, a map `y` of the output's shape, and `weight`; any of them may be a gradient.
class Call {
 public:
  Call(const Tensor& x, const char* x_name, const Tensor& weight, const char* weight_name, const Tensor& y,
       const char* y_name, int64_t stride, int64_t pad, int64_t dilation)
      : x_(x) {
    const auto [batch, ins, height, width] = sizes_of<4>(x, x_name);
    const auto sizes = sizes_of<4>(weight, weight_name);
    window = {sizes[0], ins, sizes[2], sizes[3], stride, pad, dilation};
    expect(weight, weight_name, {window.outs, ins, window.height, window.width}, x, ScalarType::Float);
    STD_TORCH_CHECK(window.size() > 0 && ins % kChannelStep == 0 && window.outs % kChannelStep == 0, weight_name,
                    " must have multiples of ", kChannelStep, " channels");
    STD_TORCH_CHECK(stride > 0 && pad >= 0 && dilation > 0 && std::max({stride, pad, dilation}) <= INT16_MAX,
                    "stride, padding or dilation is out of range");
    // How far the window can move.
    const int64_t down = height - 1 + pad - window.dy(window.taps() - 1);
    const int64_t across = width - 1 + pad - window.dx(window.taps() - 1);
    STD_TORCH_CHECK(height && width && down >= 0 && across >= 0, x_name, " must be at least as large as the window");
    expect(y, y_name, {batch, window.outs, down / stride + 1, across / stride + 1}, x);
    zeros_.resize(std::max(ins, window.outs));
  }

  template <typename T>
  Map<T> input(const Tensor& t) {
    return map<T>(held_.emplace_back(dense(t, true)));
  }

  template <typename T>
  Map<T> output(const Tensor& t, const char* name) {
    STD_TORCH_CHECK(is_dense(t, true), name, " must be dense channels_last");
    return map<T>(t);
  }

  Filter filter(const Tensor& weight) {
    const bool channels_last = is_dense(weight, true);
    return {window, static_cast<float*>(held_.emplace_back(dense(weight, channels_last)).data_ptr()), channels_last};
  }

  const float* per_channel(const Optional& t, const char* name) {
    STD_TORCH_CHECK(t, name, " must be given with norm_weight");
    expect(*t, name, {window.outs}, x_, ScalarType::Float);
    return static_cast<const float*>(held_.emplace_back(torch::stable::contiguous(*t)).data_ptr());
  }

  // Calls body(Method<T>{}, T{}). `skips_padding` says whether the direct method does, in this pass.
  template <typename Body>
  void run(bool skips_padding, const Body& body) const {
    if (x_.scalar_type() == ScalarType::Float) return choose<float>(skips_padding, body);
#ifdef __AVX512F__
    if (x_.scalar_type() == ScalarType::BFloat16 && has_bfloat16()) return choose<BFloat16>(skips_padding, body);
#endif
    STD_TORCH_CHECK(false, "x must be float32, or bfloat16 on a CPU with AVX-512 BF16");
  }

  Window window;

 private:
  template <typename T>
  Map<T> map(const Tensor& t) const {
    return {static_cast<T*>(t.data_ptr()),
            t.size(0),
            t.size(2),
            t.size(3),
            t.size(1),
            reinterpret_cast<const T*>(zeros_.data())};
  }

  template <typename T, typename Body>
  void choose(bool skips_padding, const Body& body) const {
    // Larger tiles take fewer products but round worse. These are the largest that keep to the error rule on any map.
    constexpr int kHeight = 2, kWidth = kPerWord<T> > 1 ? 2 : 4;
    // Both costs are in products per pair of channels.
    constexpr float kWithTransforms = 1.25;
    const int64_t batch = x_.size(0), height = x_.size(2), width = x_.size(3);
    const Tiling down = {height, kHeight, window.dilation}, across = {width, kWidth, window.dilation};
    const int64_t tiles = round_up(batch * down.count() * across.count(), tile_rows(kTileVectors));
    const float winograd = (kHeight + 2) * (kWidth + 2) * (kWithTransforms * tiles + kWeightsCost<T>);
    // Along a side, the outer taps read padding for `dilation` pixels. Only whole register tiles of it are skipped.
    const auto products = [&](int64_t length, int64_t ragged) {
      return 3 * length - (skips_padding ? 2 * std::clamp<int64_t>(window.dilation - ragged, 0, length) : 0);
    };
    const float direct = batch * products(height, 1) * products(width, tile_rows(kTileVectors)) + 9 * kWeightsCost<T>;
    const bool fits = window.height == 3 && window.width == 3 && window.stride == 1 && window.pad == window.dilation;
    if (fits && winograd < direct) return body(Winograd<T, kHeight, kWidth>{}, T{});
    body(Direct<T>{}, T{});
  }

  const Tensor& x_;
  std::vector<Tensor> held_;
  std::vector<float> zeros_;
};

void forward(Tensor x, Tensor weight, Optional bias, int64_t stride, int64_t pad, int64_t dilation,
             Optional norm_weight, Optional norm_bias, Optional mean, Optional var, double eps, Optional residual,
             bool relu, Tensor out) {
  Call call(x, "x", weight, "weight", out, "out", stride, pad, dilation);
  if (residual) expect(*residual, "residual", out.sizes(), x);
  const float *scale = nullptr, *shift = bias ? call.per_channel(bias, "bias") : nullptr;
  std::vector<float> folded;
  if (norm_weight) {
    const int64_t n = call.window.outs;
    const float *gamma = call.per_channel(norm_weight, "norm_weight"), *beta = call.per_channel(norm_bias, "norm_bias");
    const float *means = call.per_channel(mean, "mean"), *vars = call.per_channel(var, "var");
    folded.resize(2 * n);
    for (int64_t c = 0; c < n; ++c) folded[c] = gamma[c] / std::sqrt(vars[c] + float(eps));
    for (int64_t c = 0; c < n; ++c) folded[n + c] = ((shift ? shift[c] : 0) - means[c]) * folded[c] + beta[c];
    scale = folded.data(), shift = scale + n;
  }
  call.run(true, [&]<typename T>(auto method, T) {
    const T* added = residual ? call.input<T>(*residual).data : nullptr;
    method.forward(call.input<T>(x), call.filter(weight), {call.output<T>(out, "out"), scale, shift, added, relu});
  });
}

void input_gradient(Tensor grad, Tensor weight, int64_t stride, int64_t pad, int64_t dilation, Tensor out) {
  Call call(out, "out", weight, "weight", grad, "grad", stride, pad, dilation);
  call.run(true, [&]<typename T>(auto method, T) {
    method.input_gradient(call.input<T>(grad), call.filter(weight), {call.output<T>(out, "out")});
  });
}

void weight_gradient(Tensor grad, Tensor x, int64_t stride, int64_t pad, int64_t dilation, Tensor out) {
  Call call(x, "x", out, "out", grad, "grad", stride, pad, dilation);
  STD_TORCH_CHECK(is_dense(out, true) || is_dense(out, false), "out must be dense");
  const Filter sums = call.filter(out);
  if (x.size(0) == 0) return void(std::fill_n(sums.data, out.numel(), 0.f));
  call.run(false, [&]<typename T>(auto method, T) {
    method.weight_gradient(call.input<T>(grad), call.input<T>(x), sums);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CPU, m) {
  m.impl("convolution", TORCH_BOX(&forward));
  m.impl("convolution_input_gradient", TORCH_BOX(&input_gradient));
  m.impl("convolution_weight_gradient", TORCH_BOX(&weight_gradient));
}

}  // namespace gazeops::cpu::conv
