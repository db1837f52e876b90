// relu(batch_norm(x) + residual) on channels_last maps: entry points and per-channel arithmetic for the CPU and CUDA.
// A device sums bands of pixels into `partials`, adds the bands up in double, then writes the map.
#pragma once

#include <vector>

#include "core/dense.h"
#include "core/elements.h"
#include "norm/running.h"

namespace gazeops::norm {

constexpr int64_t kChannelStep = 16;

// Maps are dense [pixels, channels]. The mask has a bit for each element, set where the ReLU let it pass.
struct Operands {
  int64_t pixels, channels;
  bool live;  // the statistics are the batch's own
  float eps;
  const void *x, *residual, *grad;
  const void* second_grad;  // on a GPU: added to `grad`, and then there is a `residual_grad` to keep the sum
  const float *weight, *bias, *mean, *var;
  uint8_t* mask;  // null without a ReLU
  void *out, *residual_grad;  // backward's `out` is the gradient of x
  float* moments;  // as forward used them: [mean, variance, what rounding took off the mean][channels]
  float *weight_grad, *bias_grad;
  Running running;
};

struct Sums {
  double first, second;  // forward: Σx and Σx²; backward: Σg and Σg·(x − mean)

  // From sums of x − pivot, which keep their digits in float32 when the mean dwarfs the spread.
  static constexpr Sums around(double pivot, double count, double first, double second) {
    return {first + count * pivot, second + pivot * (2 * first + count * pivot)};
  }
  constexpr void add(const Sums& other) { first += other.first, second += other.second; }
};

constexpr void write_moments(const Operands& o, int64_t c, const Sums& sums) {
  const double mean = sums.first / o.pixels, raw = sums.second / o.pixels - mean * mean, var = raw < 0 ? 0 : raw;
  o.moments[c] = mean;
  o.moments[o.channels + c] = var;
  o.moments[2 * o.channels + c] = mean - float(mean);
  o.running.update(c, mean, var * o.pixels / (o.pixels - 1));
}

// Backward reads this copy, because the running statistics may have moved on by then.
constexpr void copy_frozen_moments(const Operands& o, int64_t c) {
  o.moments[c] = o.mean[c];
  o.moments[o.channels + c] = o.var[c];
  o.moments[2 * o.channels + c] = 0;
}

// The bias for (x − mean) · scale. Where the spread is small beside the mean, `scale` magnifies the mean's rounding.
constexpr float corrected_bias(const Operands& o, int64_t c, float scale) {
  return o.live ? o.bias[c] - o.moments[2 * o.channels + c] * scale : o.bias[c];
}

constexpr void write_gradients(const Operands& o, int64_t c, const Sums& sums, float inverse_std) {
  o.bias_grad[c] = sums.first;
  o.weight_grad[c] = sums.second * inverse_std;
}

using Optional = std::optional<Tensor>;

class Call {
 public:
  Call(const Tensor& x, const Tensor& weight, double eps, bool live) : x_(x), sizes_(sizes_of<4>(x, "x")) {
    o = {sizes_[0] * sizes_[2] * sizes_[3], sizes_[1], live, float(eps)};
    STD_TORCH_CHECK(o.channels > 0 && o.channels % kChannelStep == 0, "x must have a multiple of 16 channels");
    o.x = input(x, "x");
    o.weight = per_channel(weight, "weight");
  }

  // With `batches`, `mean` and `var` are running statistics to update. Without it they are frozen ones to use.
  static Call forward(const Tensor& x, const Optional& residual, const Tensor& weight, const Tensor& bias,
                      const Optional& mean, const Optional& var, const Optional& batches, double momentum, double eps,
                      bool relu, const Tensor& out, const Tensor& moments, const Tensor& mask) {
    STD_TORCH_CHECK(!mean == !var && (mean || !batches), "mean and var must be given together, and with batches");
    Call call(x, weight, eps, !mean || batches);
    Operands& o = call.o;
    o.residual = residual ? call.input(*residual, "residual") : nullptr;
    o.bias = call.per_channel(bias, "bias");
    o.out = call.output(out, "out");
    o.moments = call.plain<float>(moments, "moments", {3, o.channels});
    if (batches) o.running = Running::of(*mean, *var, batches, momentum, o.channels, x);
    uint8_t* bits = call.plain<uint8_t>(mask, "mask", {relu ? o.pixels : 0, o.channels / 8});
    o.mask = relu ? bits : nullptr;
    o.mean = o.live ? o.moments : call.per_channel(*mean, "mean");
    o.var = o.live ? o.moments + o.channels : call.per_channel(*var, "var");
    return call;
  }

  static Call backward(const Tensor& grad, const Tensor& x, const Optional& mask, const Tensor& weight,
                       const Tensor& mean, const Tensor& var, double eps, bool live, const Optional& x_grad,
                       const Tensor& weight_grad, const Tensor& bias_grad, const Optional& residual_grad) {
    Call call(x, weight, eps, live);
    Operands& o = call.o;
    o.grad = call.input(grad, "grad");
    o.mask = mask ? call.plain<uint8_t>(*mask, "mask", {o.pixels, o.channels / 8}) : nullptr;
    o.mean = call.per_channel(mean, "mean");
    o.var = call.per_channel(var, "var");
    o.out = x_grad ? call.output(*x_grad, "x_grad") : nullptr;
    o.residual_grad = residual_grad ? call.output(*residual_grad, "residual_grad") : nullptr;
    o.weight_grad = call.plain<float>(weight_grad, "weight_grad", {o.channels});
    o.bias_grad = call.plain<float>(bias_grad, "bias_grad", {o.channels});
    return call;
  }

  // Copied unless it is dense and fit for 16-byte accesses.
  const void* input(const Tensor& t, const char* name) {
    expect(t, name, sizes_, x_);
    const Tensor map = dense(t, true);
    return held_.emplace_back(aligned(map) ? map : torch::stable::clone(map)).data_ptr();
  }

  void* output(const Tensor& t, const char* name) const {
    expect(t, name, sizes_, x_);
    STD_TORCH_CHECK(is_dense(t, true) && aligned(t), name, " must be dense channels_last, aligned to 16 bytes");
    return t.data_ptr();
  }

  const float* per_channel(const Tensor& t, const char* name) {
    expect(t, name, {o.channels}, x_, ScalarType::Float);
    return static_cast<const float*>(held_.emplace_back(torch::stable::contiguous(t)).data_ptr());
  }

  template <typename T>
  T* plain(const Tensor& t, const char* name, Shape shape) const {
    expect(t, name, shape, x_, sizeof(T) == 1 ? ScalarType::Byte : ScalarType::Float);
    STD_TORCH_CHECK(t.is_contiguous(), name, " must be contiguous");
    return static_cast<T*>(t.data_ptr());
  }

  void expect_statistics() const {
    STD_TORCH_CHECK(o.pixels > 1 || !o.live, "x must have two pixels for statistics of its own");
  }

  Operands o;

 private:
  static bool aligned(const Tensor& t) { return reinterpret_cast<uintptr_t>(t.data_ptr()) % 16 == 0; }

  const Tensor& x_;
  const std::array<int64_t, 4> sizes_;
  std::vector<Tensor> held_;
};

template <typename Device>
struct Kernels {
  static void forward(Tensor x, Optional residual, Tensor weight, Tensor bias, Optional mean, Optional var,
                      Optional batches, double momentum, double eps, bool relu, Tensor out, Tensor moments, Tensor mask) {
    const Call call = Call::forward(x, residual, weight, bias, mean, var, batches, momentum, eps, relu, out, moments, mask);
    call.expect_statistics();
    dispatch(x.scalar_type(), [&]<typename T>(T) { Device::template forward<T>(call.o, x); });
  }

  static void backward(Tensor grad, Tensor x, Optional mask, Tensor weight, Tensor mean, Tensor var, double eps, bool live,
                       Tensor x_grad, Tensor weight_grad, Tensor bias_grad, Optional residual_grad) {
    const Call call = Call::backward(grad, x, mask, weight, mean, var, eps, live, x_grad, weight_grad, bias_grad, residual_grad);
    call.expect_statistics();
    dispatch(x.scalar_type(), [&]<typename T>(T) { Device::template backward<T>(call.o, x); });
  }

  template <typename Library>
  static void add_to(Library& m) {
    m.impl("norm_act", TORCH_BOX(&forward));
    m.impl("norm_act_backward", TORCH_BOX(&backward));
  }
};

}  // namespace gazeops::norm
