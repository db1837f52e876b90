// BatchNorm with its residual and ReLU: a pass that sums, a small kernel that adds the blocks' sums up, and a pass that
// writes. The last two start early, behind the one before. No atomics, so runs repeat bit for bit.
#include "norm/pool.cuh"

namespace gazeops::cuda {
namespace {

using norm::Call;
using norm::Operands;
using norm::Optional;
using norm::Sums;

// How many pixels of this many maps a thread has in flight: 128 bytes keep an H100's memory busy.
template <typename T>
constexpr int slots(int maps) {
  return 16 / sizeof(T) / maps;
}

// What a thread reads of one pixel: x, and beside it the residual or the gradient.
template <typename T>
struct Pixel {
  Eight<T> x, other, second_grad;
  unsigned bits;
};

__device__ __forceinline__ float inverse_std(const Operands& o, int64_t c) { return rsqrtf(o.var[c] + o.eps); }

// Adds the block's sums, first and second for eight channels a thread, and keeps finish(i, first, second).
template <typename Finish>
__device__ __forceinline__ void sum_over_block(const Tiling& t, const Walker& at, float (&sums)[2 * kWide], const Finish& finish) {
  __shared__ float warps[kThreads / kWarp][2 * kWide][kWarp];
  let_next_kernel_start();
  sum_over_lanes(sums, t.lanes, kWarp);
#pragma unroll
  for (int i = 0; i < 2 * kWide; ++i) warps[threadIdx.x / kWarp][i][threadIdx.x % kWarp] = sums[i];
  __syncthreads();
  const int lane = threadIdx.x % t.lanes, i = at.row;
  if (i >= kWide) return;
  float first = 0, second = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) first += warps[warp][i][lane], second += warps[warp][kWide + i][lane];
  t.partials[(at.channel + i) * t.bands + at.band] = finish(i, first, second);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResident) measure(Operands o, Tiling t) {
  const Walker at(o, t);
  const int64_t pivots = (at.first - at.row) * o.channels + at.channel;
  const Eight<T> pivot = Eight<T>::load(o.x, pivots);
  const float own_pivot = static_cast<const T*>(o.x)[pivots + at.row % kWide];
  float sums[2 * kWide] = {};
  const auto load = [&](int64_t index) { return Eight<T>::load(o.x, index); };
  at.walk<slots<T>(1), true>(load, [] {}, [&](int64_t, const Eight<T>& x) {
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const float v = x[i] - pivot[i];
      sums[i] += v, sums[kWide + i] += v * v;
    }
  });
  const int count = t.turns * t.rows() + min(max(t.rest - at.band * t.rows(), 0), t.rows());
  sum_over_block(t, at, sums, [&](int, float first, float second) { return Sums::around(own_pivot, count, first, second); });
}

// A warp adds up the bands of one channel.
template <bool Backward>
__global__ void __launch_bounds__(kThreads) add_bands(Operands o, Tiling t) {
  constexpr int kSlots = 9;  // one round for the bands of a GPU with up to 144 multiprocessors
  const int64_t c = warp_index();
  wait_for_last_kernel();
  let_next_kernel_start();  // only now, so that it can read what that kernel wrote without waiting for this one
  Sums sums = {};
  for (unsigned band = threadIdx.x % kWarp; band < t.bands; band += kSlots * kWarp) {
    Sums parts[kSlots] = {};
#pragma unroll
    for (int k = 0; k < kSlots; ++k) {
      if (band + k * kWarp < t.bands) parts[k] = t.partials[c * t.bands + band + k * kWarp];
    }
#pragma unroll
    for (const Sums& part : parts) sums.add(part);
  }
  for (int bit = 1; bit < kWarp; bit *= 2) {
    sums.add({__shfl_xor_sync(kAllLanes, sums.first, bit), __shfl_xor_sync(kAllLanes, sums.second, bit)});
  }
  if (threadIdx.x % kWarp > 0) return;
  if constexpr (Backward) {
    norm::write_gradients(o, c, sums, inverse_std(o, c));
  } else {
    norm::write_moments(o, c, sums);
  }
}

template <typename T, bool Residual>
__global__ void __launch_bounds__(kThreads, kResident) normalise(Operands o, Tiling t) {
  const Walker at(o, t);
  float mean[kWide], scale[kWide], bias[kWide];
  const auto load = [&](int64_t index) {
    return Pixel<T>{Eight<T>::load(o.x, index, true), Residual ? Eight<T>::load(o.residual, index, true) : Eight<T>{}};
  };
  const auto prepare = [&] {
    wait_for_last_kernel();
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const int64_t c = at.channel + i;
      mean[i] = o.mean[c], scale[i] = o.weight[c] * inverse_std(o, c), bias[i] = norm::corrected_bias(o, c, scale[i]);
    }
    if (!o.live && at.band == 0 && at.row < kWide) norm::copy_frozen_moments(o, at.channel + at.row);
  };
  at.walk<slots<T>(1 + Residual), false>(load, prepare, [&](int64_t index, const Pixel<T>& pixel) {
    float values[kWide];
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      float v = (pixel.x[i] - mean[i]) * scale[i] + bias[i];
      if constexpr (Residual) v += pixel.other[i];
      const bool passes = !(o.mask && v <= 0);
      bits |= unsigned(passes) << i;
      values[i] = passes ? v : 0.f;
    }
    Eight<T>::of(values).store(o.out, index);
    if (o.mask) o.mask[index >> 3] = bits;
  });
}

// With frozen statistics the gradient of x does not wait for the sums, and this pass is the only one over the map.
template <typename T>
__global__ void __launch_bounds__(kThreads, kResident) sum_gradients(Operands o, Tiling t) {
  const Walker at(o, t);
  float mean[kWide], scale[kWide], sums[2 * kWide] = {};
  const auto load = [&](int64_t index) {
    const Eight<T> x = Eight<T>::load(o.x, index), grad = Eight<T>::load(o.grad, index, o.residual_grad);
    return Pixel<T>{x, grad, o.second_grad ? Eight<T>::load(o.second_grad, index, true) : Eight<T>{}, o.mask ? o.mask[index >> 3] : 0xffu};
  };
  const auto prepare = [&] {
#pragma unroll
    for (int i = 0; i < kWide; ++i) mean[i] = o.mean[at.channel + i], scale[i] = o.weight[at.channel + i] * inverse_std(o, at.channel + i);
  };
  at.walk<slots<T>(2), true>(load, prepare, [&](int64_t index, const Pixel<T>& pixel) {
    float values[kWide];
#pragma unroll
    for (int i = 0; i < kWide; ++i) values[i] = pixel.bits >> i & 1 ? pixel.other[i] + pixel.second_grad[i] : 0.f;
    if (o.residual_grad) {
      // The sums are of what the second pass will read.
      const Eight<T> rounded = Eight<T>::of(values);
      rounded.store(o.residual_grad, index);
#pragma unroll
      for (int i = 0; i < kWide; ++i) values[i] = rounded[i];
    }
#pragma unroll
    for (int i = 0; i < kWide; ++i) sums[i] += values[i], sums[kWide + i] += values[i] * (pixel.x[i] - mean[i]);
    if (o.live || !o.out) return;
#pragma unroll
    for (int i = 0; i < kWide; ++i) values[i] *= scale[i];
    Eight<T>::of(values).store(o.out, index);
  });
  sum_over_block(t, at, sums, [](int, float first, float second) { return Sums{first, second}; });
}

// The gradient of x in a thread's channels, from the gradient that passed the ReLU.
struct Gradient {
  float mean[kWide], scale[kWide], level[kWide], slope[kWide];

  // `share` is one pixel's part in the statistics.
  __device__ __forceinline__ void prepare(const Operands& o, int64_t channel, float share) {
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      const int64_t c = channel + i;
      const float inverse = inverse_std(o, c);
      mean[i] = o.mean[c], scale[i] = o.weight[c] * inverse;
      level[i] = o.live ? o.bias_grad[c] * share : 0, slope[i] = o.live ? o.weight_grad[c] * inverse * share : 0;
    }
  }
  __device__ __forceinline__ float of(int i, float grad, float x) const {
    return (grad - level[i] - (x - mean[i]) * slope[i]) * scale[i];
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kResident) live_gradient(Operands o, Tiling t) {
  const Walker at(o, t);
  Gradient gradient;
  const auto load = [&](int64_t index) {
    return Pixel<T>{Eight<T>::load(o.x, index, true), Eight<T>::load(o.grad, index, true), {}, o.mask ? o.mask[index >> 3] : 0xffu};
  };
  const auto prepare = [&] {
    wait_for_last_kernel();
    gradient.prepare(o, at.channel, 1.f / o.pixels);
  };
  at.walk<slots<T>(2), false>(load, prepare, [&](int64_t index, const Pixel<T>& pixel) {
    float values[kWide];
#pragma unroll
    for (int i = 0; i < kWide; ++i) values[i] = gradient.of(i, pixel.bits >> i & 1 ? pixel.other[i] : 0.f, pixel.x[i]);
    Eight<T>::of(values).store(o.out, index);
  });
}

// Runs a kernel that fills the partial sums, then adds them up.
template <bool Backward>
void reduce(void (*kernel)(Operands, Tiling), const Operands& o, const Tensor& on) {
  Tiling t = tile(o, on);
  const Tensor memory = torch::stable::new_empty(on, {t.bands * o.channels * 2}, ScalarType::Double);
  t.partials = static_cast<Sums*>(memory.data_ptr());
  launch(on, kernel, t.blocks(), kThreads, o, t);
  launch(on, add_bands<Backward>, Grid(o.channels / (kThreads / kWarp), true), kThreads, o, t);
}

template <typename T>
void write_output(const Operands& o, const Tensor& on, bool early) {
  const Tiling t = tile(o, on);
  launch(on, o.residual ? normalise<T, true> : normalise<T, false>, Grid(t.blocks(), early), kThreads, o, t);
}

struct Device {
  template <typename T>
  static void forward(const Operands& o, const Tensor& on) {
    if (o.live) reduce<false>(measure<T>, o, on);
    write_output<T>(o, on, o.live);
  }

  template <typename T>
  static void backward(Operands o, const Tensor& on) {
    reduce<true>(sum_gradients<T>, o, on);
    if (!o.live) return;
    if (o.residual_grad) o.grad = o.residual_grad, o.mask = nullptr;
    const Tiling t = tile(o, on);
    launch(on, live_gradient<T>, Grid(t.blocks(), true), kThreads, o, t);
  }
};

void forked_backward(Tensor grad, Tensor second_grad, Tensor x, Optional mask, Tensor weight, Tensor mean, Tensor var,
                     double eps, bool live, Tensor x_grad, Tensor weight_grad, Tensor bias_grad, Tensor residual_grad) {
  Call call = Call::backward(grad, x, mask, weight, mean, var, eps, live, x_grad, weight_grad, bias_grad, residual_grad);
  call.expect_statistics();
  call.o.second_grad = call.input(second_grad, "second_grad");
  dispatch(x.scalar_type(), [&]<typename T>(T) { Device::backward<T>(call.o, x); });
}

// `whole` is the call on x, and `pooled` that on the picked values.
Windows windows_of(const Call& whole, const Call& pooled, const Tensor& x, const Tensor& picked, const Tensor& places) {
  const int64_t height = x.size(2), width = x.size(3), rows = ceil_div(height, 2), columns = ceil_div(width, 2);
  whole.expect_statistics();
  STD_TORCH_CHECK(std::max(height, width) <= 1 << 30, "x must have sides of at most 2^30");
  expect(picked, "picked", {x.size(0), x.size(1), rows, columns}, x);
  uint8_t* bits = pooled.plain<uint8_t>(places, "places", {pooled.o.pixels, pooled.o.channels / 2});
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(bits) % 4 == 0, "places must be aligned to 4 bytes");
  return {int(height), int(width), int(rows), int(columns), whole.o.x, pooled.output(picked, "picked"), nullptr,
          reinterpret_cast<uint32_t*>(bits)};
}

void pooled_forward(Tensor x, Tensor weight, Tensor bias, Tensor mean, Tensor var, Optional batches, double momentum,
                    double eps, Tensor out, Tensor moments, Tensor mask, Tensor picked, Tensor places) {
  const Call whole(x, weight, eps, batches.has_value());
  const Call pooled = Call::forward(picked, {}, weight, bias, mean, var, batches, momentum, eps, true, out, moments, mask);
  const Windows w = windows_of(whole, pooled, x, picked, places);
  Operands measured = pooled.o;
  measured.x = whole.o.x, measured.pixels = whole.o.pixels;
  dispatch(x.scalar_type(), [&]<typename T>(T) {
    if (measured.live) reduce<false>(measure<T>, measured, x);
    const Tiling t = tile(pooled.o, x);
    launch(x, pick_maxima<T>, t.blocks(), kThreads, pooled.o, t, w);
    write_output<T>(pooled.o, x, false);
  });
}

void pooled_backward(Tensor grad, Tensor x, Tensor mask, Tensor picked, Tensor places, Tensor weight, Tensor mean,
                     Tensor var, double eps, bool live, Tensor x_grad, Tensor weight_grad, Tensor bias_grad) {
  const Call whole(x, weight, eps, live);
  const Call pooled = Call::backward(grad, picked, mask, weight, mean, var, eps, live, {}, weight_grad, bias_grad, {});
  Windows w = windows_of(whole, pooled, x, picked, places);
  w.x_grad = whole.output(x_grad, "x_grad");
  dispatch(x.scalar_type(), [&]<typename T>(T) {
    reduce<true>(sum_gradients<T>, pooled.o, x);
    const Tiling t = tile(pooled.o, x);
    launch(x, spread_maxima<T, Gradient>, Grid(t.blocks(), true), kThreads, pooled.o, t, w, 1.f / whole.o.pixels);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CUDA, m) {
  norm::Kernels<Device>::add_to(m);
  m.impl("forked_norm_act_backward", TORCH_BOX(&forked_backward));
  m.impl("pooled_norm_act", TORCH_BOX(&pooled_forward));
  m.impl("pooled_norm_act_backward", TORCH_BOX(&pooled_backward));
}

}  // namespace gazeops::cuda
