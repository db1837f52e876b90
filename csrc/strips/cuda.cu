// Starts the strip kernels on a GPU.
#include "strips/planes.cuh"
#include "strips/tiles.cuh"

namespace gazeops::cuda {
namespace {

template <bool Transposes>
struct Device {
  template <typename Formula>
  static void spread(const Operands& o, const Tensor& out) {
    dispatch(out.scalar_type(), [&]<typename T>(T) {
      if (const auto p = as_planes<T>(o)) {
        return launch(out, spread_planes<Formula, T>, p->blocks, kPlaneThreads, o, *p);
      }
      const Tiling t = tile<T>(o, out, false);
      const std::array kernels = {spread_tiles<Formula, T, false, false>, spread_tiles<Formula, T, false, true>,
                                  spread_tiles<Formula, T, true, false>, spread_tiles<Formula, T, true, true>};
      launch(out, kernels[variant(o, t)], ceil_div(t.tiles, kThreads / kWarp), kThreads, o, t);
    });
  }

  template <typename Formula>
  static void reduce(const Operands& o, const Tensor& like) {
    dispatch(like.scalar_type(), [&]<typename T>(T) {
      const Tiling t = tile<T>(o, like, true);
      const unsigned channels = Transposes ? like.size(1) : 1;
      Sums rows = {o.row_out, nullptr, o.inner > 1 ? t.spans : t.chunks, o.height * o.inner, o.row_scale, channels};
      Sums cols = {o.col_out, nullptr, t.stacks, o.width * o.inner, o.col_scale, channels};
      if (const auto p = as_planes<T>(o)) {
        return launch(like, reduce_planes<Formula, T>, p->blocks, kPlaneThreads, o, *p, rows, cols);
      }
      const auto unfinished = [&](const Sums& sums) { return sums.parts > 1 ? o.outer * sums.size : 0; };
      const int64_t elements = unfinished(rows) + unfinished(cols), col_floats = unfinished(cols) * cols.parts;
      std::optional<Tensor> memory;
      if (elements) {
        memory = torch::stable::new_empty(like, {col_floats + unfinished(rows) * rows.parts}, ScalarType::Float);
        cols.partial = static_cast<float*>(memory->data_ptr());
        rows.partial = cols.partial + col_floats;
      }
      const std::array kernels = {reduce_tiles<Formula, T, false, false>, reduce_tiles<Formula, T, false, true>,
                                  reduce_tiles<Formula, T, true, false>, reduce_tiles<Formula, T, true, true>};
      const int warps = t.team * ceil_div(kThreads / kWarp, t.team);
      launch(like, kernels[variant(o, t)], ceil_div(t.tiles, warps), warps * kWarp, o, t, rows, cols);
      launch(like, add_parts<T>, ceil_div(elements, kThreads), kThreads, rows, cols, unfinished(rows), elements);
    });
  }
};

// The strip layer's matrix products want their channels innermost.
// Calls kernel(Kernels<...>{}, row_out, col_out) with the outputs' memory described as x's own strips.
template <typename Kernel>
void into_channels_last(const Tensor& x, const Tensor& row_out, const Tensor& col_out, const Kernel& kernel) {
  sizes_of<4>(x, "x");
  if (is_channels_last(x)) return kernel(strips::Kernels<Device<false>>{}, row_out, col_out);
  const auto as_nchw = [](const Tensor& strip, const char* name) {
    const auto sizes = sizes_of<3>(strip, name);
    STD_TORCH_CHECK(is_dense(strip, true), name, " must be dense, with its channels innermost");
    AtenTensorHandle view;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(strip.get(), 3, sizes.data(), dense_strides(sizes, false).data(), 0, &view));
    return Tensor(view);
  };
  kernel(strips::Kernels<Device<true>>{}, as_nchw(row_out, "row_out"), as_nchw(col_out, "col_out"));
}

void pool_channels_last(Tensor x, Tensor row_out, Tensor col_out) {
  into_channels_last(x, row_out, col_out, [&](auto kernels, auto... outputs) { kernels.pool(x, outputs...); });
}

void gate_backward_channels_last(Tensor grad, Tensor x, Tensor rows, Tensor cols, bool product, Tensor row_out,
                                 Tensor col_out) {
  into_channels_last(x, row_out, col_out, [&](auto kernels, auto... outputs) {
    kernels.gate_backward(grad, x, rows, cols, product, outputs...);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CUDA, m) {
  strips::Kernels<Device<false>>::add_to(m);
  m.impl("strip_pool_channels_last", TORCH_BOX(&pool_channels_last));
  m.impl("strip_gate_backward_channels_last", TORCH_BOX(&gate_backward_channels_last));
}

}  // namespace gazeops::cuda
