// Attention in 16 bits on Hopper, for lines so short that one thread block takes a whole line. Tensors are [sample,
// line, position, channel]. Criss-cross attention runs along the columns, then along the rows, which take up their result.
#include "attention/forward.cuh"
#include "attention/head_backward.cuh"

namespace gazeops::cuda::attention {
namespace {

constexpr int kLongest = 128, kHeadBlocks = 13, kWidest = 128;
constexpr int kReservedBytes = 1 << 10;  // of shared memory, beside each block's own

class Call {
 public:
  Call(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& lse, double scale, bool cross)
      : q_(q), sizes_(sizes_of<4>(q, "q")), v_width_(sizes_of<4>(v, "v")[3]) {
    const auto [samples, lines, length, width] = sizes_;
    STD_TORCH_CHECK(q.element_size() == 2, "q must be float16 or bfloat16");
    STD_TORCH_CHECK(0 < width && width <= kWidest && 0 < v_width_ && v_width_ < 1 << 30, "q and v must have a width that the kernels take");
    const bool is_head = !cross && length <= kSide * kHeadBlocks && std::max(width, v_width_) <= kSlice;
    STD_TORCH_CHECK(is_head || std::max(length, cross ? lines : 0) <= kLongest, "q must have shorter lines");
    STD_TORCH_CHECK(length > 0 && (!cross || lines > 1), "q must have a token, and two rows for criss-cross attention");
    STD_TORCH_CHECK(samples * lines * length < 1 << 30, "q must have fewer tokens");
    rows.q = lines_of(q, "q", width), rows.k = lines_of(k, "k", width), rows.v = lines_of(v, "v", v_width_);
    rows.lse = words_of(lse, "lse");
    rows.scale = scale, rows.lines = lines, rows.count = samples * lines, rows.length = length;
    rows.panels = ceil_div(width, kSide), rows.slices = ceil_div(v_width_, kSlice);
    rows.resumes = cross;
  }

  Lines like_q(const Tensor& t, const char* name) const { return lines_of(t, name, sizes_[3]); }
  Lines like_v(const Tensor& t, const char* name) const { return lines_of(t, name, v_width_); }

  // It may have any strides, and lack the channels that fill the last vector of `like`.
  Result result(const Tensor& t, const char* name, const Lines& like) const {
    const int64_t width = sizes_of<4>(t, name)[3];
    if (width == like.width && has_vectors(t)) return {lines_of(t, name, width)};
    expect(t, name, {sizes_[0], sizes_[1], sizes_[2], ceil_div(width, 8) * 8 == like.width ? width : like.width}, q_);
    const auto steps = t.strides();
    return {{.width = int(width)}, {static_cast<uint16_t*>(t.data_ptr()), steps[0], steps[1], steps[2], steps[3]}};
  }

  double* words_of(const Tensor& t, const char* name) const {
    expect(t, name, {sizes_[0], sizes_[1], sizes_[2]}, q_, ScalarType::Double);
    STD_TORCH_CHECK(t.is_contiguous(), name, " must be contiguous");
    return static_cast<double*>(t.data_ptr());
  }

  static Pass turned(Pass o) {
    for (Lines* x : {&o.q, &o.k, &o.v, &o.earlier, &o.grad, &o.result.lines, &o.dq.lines, &o.dk.lines}) {
      std::swap(x->line_step, x->step);
    }
    const int lines = o.length;
    o.count = o.count / o.lines * lines, o.length = o.lines, o.lines = lines;
    o.columns = true, o.resumes = false;
    return o;
  }

  Pass rows = {};

 private:
  static bool has_vectors(const Tensor& t) {
    const auto steps = t.strides();
    return steps[3] == 1 && (reinterpret_cast<uintptr_t>(t.data_ptr()) | 2 * (steps[0] | steps[1] | steps[2] | t.size(3))) % 16 == 0;
  }

  Lines lines_of(const Tensor& t, const char* name, int64_t width) const {
    expect(t, name, {sizes_[0], sizes_[1], sizes_[2], width}, q_);
    STD_TORCH_CHECK(has_vectors(t), name, " must have its channels in aligned 16-byte vectors");
    const auto steps = t.strides();
    const int64_t span = (sizes_[0] - 1) * steps[0] + (sizes_[1] - 1) * steps[1] + (sizes_[2] - 1) * steps[2] + width;
    STD_TORCH_CHECK(span / 8 <= UINT32_MAX, name, " must span less than 64 GiB");
    return {static_cast<uint4*>(t.data_ptr()), unsigned(steps[0] / 8), unsigned(steps[1] / 8), unsigned(steps[2] / 8), int(width)};
  }

  const Tensor& q_;
  const std::array<int64_t, 4> sizes_;
  const int64_t v_width_;
};

// Takes the deepest ring that leaves room for as many blocks on a multiprocessor as the shallowest does.
template <typename Ring, int Blocks>
void launch_on_ring(void (*kernel)(Pass), Pass o, const Tensor& on, int most_resident) {
  const int gpu = multiprocessors(on);
  most_resident = std::min<int64_t>(most_resident, ceil_div(o.count, gpu));
  const auto resident = [&](int stages) {
    o.stages = stages;
    return std::min((kSharedBytes + kReservedBytes) / (Ring::bytes(o) + kReservedBytes), most_resident);
  };
  int stages = 2;
  while (stages < kMostStages && (o.slices == 1 || stages < o.slices) && resident(stages + 1) == resident(2)) ++stages;
  const int64_t filling = resident(stages) * gpu;
  STD_TORCH_CHECK(filling > 0, "q must be narrower for lines of this length");
  launch_with_shared(on, kernel, o.slices == 1 ? std::min<int64_t>(o.count, filling) : o.count, Blocks * kWarp, Ring::bytes(o), o);
}

// Finishes `o`, and calls body(T{}, the number of blocks as a constant).
template <typename Body>
void with_blocks(Pass& o, const Tensor& on, const Body& body) {
  if (o.count == 0) return;
  o.bits = 30 + std::bit_width(o.lines - 1);  // exact for indices under 2^30
  o.reciprocal = ceil_div(int64_t(1) << o.bits, o.lines);
  const auto choose = [&](auto element) {
    const auto fits = [&]<int Blocks>() {
      if (o.length <= kSide * Blocks) body(element, std::integral_constant<int, Blocks>{});
      return o.length <= kSide * Blocks;
    };
    [&]<int... Blocks>() { (fits.template operator()<Blocks>() || ...); }.template operator()<1, 2, 3, 4, 7, 8, kHeadBlocks>();
  };
  on.scalar_type() == ScalarType::BFloat16 ? choose(BFloat16{}) : choose(Half{});
}

void run_forward(Pass o, const Tensor& on) {
  with_blocks(o, on, [&]<typename T, int Blocks>(T, std::integral_constant<int, Blocks>) {
    launch_on_ring<ForwardRing<T, Blocks>, Blocks>(forward<T, Blocks>, o, on, 16 / Blocks);
  });
}

void run_backward(Pass o, const Tensor& on) {
  with_blocks(o, on, [&]<typename T, int Blocks>(T, std::integral_constant<int, Blocks>) {
    if constexpr (Blocks == kHeadBlocks) {
      STD_TORCH_CHECK(!o.dq.scattered.data && !o.dk.scattered.data && !o.result.scattered.data,
                      "dq, dk and dv must have their channels in aligned 16-byte vectors");
      const int64_t blocks = std::min<int64_t>(o.count, multiprocessors(on));
      launch_with_shared(on, head_backward<T, Blocks>, blocks, ceil_div(Blocks, kOwn) * kWarp, Head<T, Blocks>::kBytes, o);
    } else {
      launch_on_ring<BackwardRing<T, Blocks>, Blocks>(backward<T, Blocks>, o, on, Blocks < 8 ? 16 / Blocks : 1);
    }
  });
}

using Optional = std::optional<Tensor>;

// The columns leave their results in the `partial` tensors, which may be the final ones.
void lines_forward(Tensor q, Tensor k, Tensor v, double scale, Tensor out, Tensor lse, Optional partial) {
  Call call(q, k, v, lse, scale, partial.has_value());
  Pass& o = call.rows;
  o.result = call.result(out, "out", o.v);
  if (partial) {
    Pass columns = o;
    o.earlier = call.like_v(*partial, "partial");
    columns.result = {o.earlier};
    run_forward(Call::turned(columns), q);
  }
  run_forward(o, q);
}

void lines_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, double scale, Tensor dq, Tensor dk,
                    Tensor dv, Optional statistics, Optional partial_dq, Optional partial_dk, Optional partial_dv) {
  const bool cross = statistics.has_value();
  STD_TORCH_CHECK(cross == !!partial_dq && cross == !!partial_dk && cross == !!partial_dv,
                  "statistics must be given together with the partial gradients");
  Call call(q, k, v, lse, scale, cross);
  Pass& o = call.rows;
  o.grad = call.like_v(grad, "grad"), o.earlier = call.like_v(out, "out");
  o.dq = call.result(dq, "dq", o.q), o.dk = call.result(dk, "dk", o.q), o.result = call.result(dv, "dv", o.v);
  if (cross) {
    o.statistics = call.words_of(*statistics, "statistics");
    Pass columns = o;
    o.earlier_dq = call.like_q(*partial_dq, "partial_dq");
    o.earlier_dk = call.like_q(*partial_dk, "partial_dk");
    o.earlier = call.like_v(*partial_dv, "partial_dv");
    columns.dq = {o.earlier_dq}, columns.dk = {o.earlier_dk}, columns.result = {o.earlier};
    run_backward(Call::turned(columns), q);
  }
  run_backward(o, q);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(gazeops_kernels, CUDA, m) {
  m.impl("line_attention", TORCH_BOX(&lines_forward));
  m.impl("line_attention_backward", TORCH_BOX(&lines_backward));
}

}  // namespace gazeops::cuda::attention
