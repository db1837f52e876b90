// One branch of the strip gate layer: a 3-tap convolution along a strip, BatchNorm, and optionally a 1x1 convolution
// (`mix`). Inside, a strip is a float matrix with a row for each position of each sample.
#include "cpu/large_matmul.h"
#include "cpu/lines.h"
#include "dense.h"

namespace gazeops::cpu {
namespace {

using Optional = std::optional<Tensor>;

// to[3 * i + t] = taps[t][i], or the other way round.
void interleave(const float* __restrict taps, int64_t channels, float* __restrict to) {
  for (int64_t i = 0; i < channels; ++i) {
    for (int t = 0; t < 3; ++t) to[3 * i + t] = taps[t * channels + i];
  }
}

void add_deinterleaved(const float* __restrict from, int64_t channels, float* __restrict before,
                       float* __restrict centre, float* __restrict after) {
  for (int64_t i = 0; i < channels; ++i) {
    before[i] += from[3 * i];
    centre[i] += from[3 * i + 1];
    after[i] += from[3 * i + 2];
  }
}

// The sum of term(row) over all rows, in parts so that its error grows slowly.
template <typename Term>
GAZEOPS_INLINE Vec sum_rows(int64_t rows, const Term& term) {
  Vec total = {};
  for (int64_t first = 0; first < rows; first += 32) {
    Vec part = {};
    for (int64_t row = first; row < std::min(first + 32, rows); ++row) part += term(row);
    total += part;
  }
  return total;
}

// The checked arguments that forward and backward share.
class Branch {
 public:
  int64_t batch, inputs, length, rows, outputs;
  bool taps_inside;  // the weights of one output run [input, tap]; for channels_last they run [tap, input]
  Matrix weight, mix = {}, convolved;
  float *scale, *shift, *mean, *variance;

  Branch(const Tensor& strip, const Tensor& weights, const Tensor& scales, const Tensor& shifts, double eps,
         const Optional& mixes, const Tensor& means, const Tensor& variances, const Tensor& saved)
      : strip_(strip), eps_(eps) {
    const auto sizes = sizes_of<3>(strip, "strip");
    const auto kernel = sizes_of<4>(weights, "weight");
    batch = sizes[0], inputs = sizes[1], length = sizes[2], rows = batch * length, outputs = kernel[0];
    STD_TORCH_CHECK(rows > 0, "strip must not be empty");
    STD_TORCH_CHECK(kernel[2] * kernel[3] == 3, "weight must have three taps");
    STD_TORCH_CHECK(inputs > 0 && outputs > 0 && inputs % 16 == 0 && outputs % 16 == 0,
                    "weight must have a multiple of 16 channels");
    taps_inside = !is_channels_last(weights);
    weight = {floats(weights, "weight", {outputs, inputs, kernel[2], kernel[3]}, !taps_inside), 3 * inputs};
    if (mixes) mix = {floats(*mixes, "mix", {outputs, outputs, 1, 1}), outputs};
    scale = floats(scales, "scale", {outputs});
    shift = floats(shifts, "shift", {outputs});
    mean = floats(means, "mean", {outputs});
    variance = floats(variances, "variance", {outputs});
    convolved = {floats(saved, "convolved", {rows, outputs}), outputs};
  }

  float* floats(const Tensor& t, const char* name, Shape shape, bool channels_last = false) const {
    return dense_floats(t, name, shape, strip_, channels_last);
  }

  Buffer buffer(int64_t columns) const { return {strip_, rows, columns}; }

  // Calls body(first channel) for each vector of output channels.
  template <typename Body>
  void for_each_channels(const Body& body) const {
    for_each_task(outputs / 16, rows * 16, 0, [&](int64_t task, float*) {
      for (int64_t c = task * 16; c < task * 16 + 16; c += kLanes) body(c);
    });
  }

  // Calls body(the sample, its rows of `m`, zeroed scratch for the strip with a position of padding at each end).
  template <typename Body>
  void for_each_sample(Matrix m, bool padded, const Body& body) const {
    const int64_t floats = padded ? (length + 2) * inputs : 0;
    for_each_task(batch, length * m.pitch, floats, [&](int64_t sample, float* scratch) {
      std::fill_n(scratch, floats, 0.f);
      body(Group{sample, 0, 1}, Stack{m[sample * length], m.pitch, 0}, Matrix{scratch, inputs});
    });
  }

  // Each position's three taps, in the order of the weights.
  void unfold(Matrix windows) const {
    const Lines from = lines_of(strip_, 3, 2, 1);
    for_each_sample(windows, true, [&](Group sample, Stack to, Matrix padded) {
      read(from, sample, {padded[1], inputs, 0});
      for (int64_t i = 0; i < length; ++i) {
        taps_inside ? interleave(padded[i], inputs, to[0][i]) : void(std::copy_n(padded[i], 3 * inputs, to[0][i]));
      }
    });
  }

  // The gradient of unfold.
  void fold(Matrix windows, const Tensor& strip_grad) const {
    const Lines to = lines_of(strip_grad, 3, 2, 1);
    for_each_sample(windows, true, [&](Group sample, Stack from, Matrix padded) {
      for (int64_t i = 0; i < length; ++i) {
        if (taps_inside) {
          add_deinterleaved(from[0][i], inputs, padded[i], padded[i + 1], padded[i + 2]);
        } else {
          for (int64_t c = 0; c < 3 * inputs; c += kLanes) store(padded[i] + c, load(padded[i] + c) + load(from[0][i] + c));
        }
      }
      write({padded[1], inputs, 0}, to, sample);
    });
  }

  Vec inverse_deviation(int64_t c) const {
    Vec result;
    for (int i = 0; i < kLanes; ++i) result[i] = 1 / std::sqrt(variance[c + i] + eps_);
    return result;
  }

  void normalise(int64_t c, Matrix to) const {
    const Vec centre = load(mean + c), factor = inverse_deviation(c) * load(scale + c), offset = load(shift + c);
    for (int64_t row = 0; row < rows; ++row) store(to[row] + c, (load(convolved[row] + c) - centre) * factor + offset);
  }

 private:
  const Tensor& strip_;
  const float eps_;
};

// `mean` and `variance` are written if the norm is `live`, and read if not.
void forward(Tensor strip, Tensor weight, Tensor scale, Tensor shift, bool live, double eps, Optional mix,
             Optional bias, Tensor out, Tensor mean, Tensor variance, Tensor convolved) {
  const Branch b(strip, weight, scale, shift, eps, mix, mean, variance, convolved);
  const float* offset = bias ? b.floats(*bias, "bias", {b.outputs}) : nullptr;
  expect(out, "out", {b.batch, b.outputs, b.length}, strip);
  const Buffer windows = b.buffer(3 * b.inputs), normalised = b.buffer(b.outputs), mixed = b.buffer(b.outputs);
  b.unfold(windows);
  large_matmul(b.rows, b.outputs, 3 * b.inputs, windows, transposed(b.weight), b.convolved);
  b.for_each_channels([&](int64_t c) {
    if (live) {
      const float count = b.rows;
      const Vec centre = sum_rows(b.rows, [&](int64_t row) { return load(b.convolved[row] + c); }) / count;
      const Vec squares = sum_rows(b.rows, [&](int64_t row) {
        const Vec distance = load(b.convolved[row] + c) - centre;
        return distance * distance;
      });
      store(b.mean + c, centre);
      store(b.variance + c, squares / count);
    }
    b.normalise(c, normalised);
  });
  if (mix) large_matmul(b.rows, b.outputs, b.outputs, normalised, transposed(b.mix), mixed);
  const Lines to = lines_of(out, 3, 2, 1);
  b.for_each_sample(mix ? mixed : normalised, false, [&](Group sample, Stack from, Matrix) {
    for (int64_t i = 0; offset && i < b.length; ++i) {
      for (int64_t c = 0; c < b.outputs; c += kLanes) store(from[0][i] + c, load(from[0][i] + c) + load(offset + c));
    }
    write(from, to, sample);
  });
}

// The three costly gradients are left out unless there is a tensor for them.
void backward(Tensor grad, Tensor strip, Tensor weight, Tensor scale, Tensor shift, bool live, double eps,
              Optional mix, Tensor mean, Tensor variance, Tensor convolved, Optional strip_grad, Optional weight_grad,
              Optional mix_grad, Tensor scale_grad, Tensor shift_grad, Tensor bias_grad) {
  const Branch b(strip, weight, scale, shift, eps, mix, mean, variance, convolved);
  expect(grad, "grad", {b.batch, b.outputs, b.length}, strip);
  if (strip_grad) expect(*strip_grad, "strip_grad", strip.sizes(), strip);
  float* dweight = weight_grad ? b.floats(*weight_grad, "weight_grad", weight.sizes(), !b.taps_inside) : nullptr;
  float* dmix = mix && mix_grad ? b.floats(*mix_grad, "mix_grad", mix->sizes()) : nullptr;
  float* dscale = b.floats(scale_grad, "scale_grad", {b.outputs});
  float* dshift = b.floats(shift_grad, "shift_grad", {b.outputs});
  float* dbias = b.floats(bias_grad, "bias_grad", {b.outputs});

  const Buffer dout = b.buffer(b.outputs), unmixed = b.buffer(b.outputs), windows = b.buffer(3 * b.inputs);
  const Lines from = lines_of(grad, 3, 2, 1);
  b.for_each_sample(dout, false, [&](Group sample, Stack to, Matrix) { read(from, sample, to); });
  if (mix) large_matmul(b.rows, b.outputs, b.outputs, dout, b.mix, unmixed);
  const Matrix d = mix ? unmixed : dout;  // the gradient after the norm, and then the one before it
  const Buffer normalised = b.buffer(b.outputs);
  b.for_each_channels([&](int64_t c) {
    if (dmix) b.normalise(c, normalised);
    const Vec centre = load(b.mean + c), inverse = b.inverse_deviation(c), factor = inverse * load(b.scale + c);
    const auto standardised = [&](int64_t row) { return (load(b.convolved[row] + c) - centre) * inverse; };
    const Vec total = sum_rows(b.rows, [&](int64_t row) { return load(d[row] + c); });
    const Vec moment = sum_rows(b.rows, [&](int64_t row) { return load(d[row] + c) * standardised(row); });
    store(dbias + c, sum_rows(b.rows, [&](int64_t row) { return load(dout[row] + c); }));
    store(dshift + c, total);
    store(dscale + c, moment);
    const float share = 1.0 / b.rows;
    for (int64_t row = 0; row < b.rows; ++row) {
      const Vec through_statistics = live ? (total + standardised(row) * moment) * share : Vec{};
      store(d[row] + c, (load(d[row] + c) - through_statistics) * factor);
    }
  });
  if (dmix) large_matmul(b.outputs, b.outputs, b.rows, transposed(dout), normalised, {dmix, b.outputs});
  if (dweight) {
    b.unfold(windows);
    large_matmul(b.outputs, 3 * b.inputs, b.rows, transposed(d), windows, {dweight, 3 * b.inputs});
  }
  if (strip_grad) {
    large_matmul(b.rows, 3 * b.inputs, b.outputs, d, b.weight, windows);
    b.fold(windows, *strip_grad);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CPU, m) {
  m.impl("strip_branch", TORCH_BOX(&forward));
  m.impl("strip_branch_backward", TORCH_BOX(&backward));
}

}  // namespace gazeops::cpu
