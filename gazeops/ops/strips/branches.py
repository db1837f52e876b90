"""The strip gate layer's convolutions and norms as one op, and each whole layer as another.

On small maps these stages, and the Python around them, decide the layer's time. Each op comes in two forms
with the same arguments: one has live norms and updates their running statistics, the other only reads them.

The first output after the results stacks the statistics that were used: the mean and variance of the rows'
norm, then of the columns'. Live variances are unbiased, as running averages want them.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from gazeops.ops import kernels
from gazeops.ops.autograd import Gradients, Needs, reference_gradients
from gazeops.ops.base import Op
from gazeops.ops.norm.running import mark_counted
from gazeops.ops.registration import Kernel
from gazeops.ops.strips import reference
from gazeops.ops.strips.reference import Branch
from gazeops.ops.strips.shapes import check_crossing, empty_strip, empty_strips
from gazeops.ops.tensors import check_map, empty_channels_last, empty_map, format_of, is_channels_last

_LEARNED = "Tensor weight1, Tensor scale1, Tensor shift1, Tensor weight2, Tensor scale2, Tensor shift2"
# The fields of two `Branch`es.
_LIVE = (
    "Tensor weight1, Tensor scale1, Tensor shift1, Tensor(a!) mean1, Tensor(b!) var1, Tensor(c!) batches1, "
    "float momentum1, Tensor weight2, Tensor scale2, Tensor shift2, Tensor(d!) mean2, Tensor(e!) var2, "
    "Tensor(f!) batches2, float momentum2"
)
_FROZEN = (
    "Tensor weight1, Tensor scale1, Tensor shift1, Tensor mean1, Tensor var1, Tensor? batches1, "
    "float momentum1, Tensor weight2, Tensor scale2, Tensor shift2, Tensor mean2, Tensor var2, "
    "Tensor? batches2, float momentum2"
)
_FIELDS = len(Branch._fields)


def _tensors(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"


def _two_branches(arguments: Sequence[Any]) -> tuple[Branch, Branch, Sequence[Any]]:
    """The branches that the arguments begin with, and the rest."""
    return Branch(*arguments[:_FIELDS]), Branch(*arguments[_FIELDS : 2 * _FIELDS]), arguments[2 * _FIELDS :]


def _running_inputs(before: int) -> tuple[int, ...]:
    places = [Branch._fields.index(name) for name in ("mean", "var", "batches")]
    return tuple(before + side * _FIELDS + place for side in (0, 1) for place in places)


def _like_strips(rows: Tensor, cols: Tensor, channels: int) -> list[Tensor]:
    channels_last = rows.stride(1) == 1 and cols.stride(1) == 1
    return [empty_strip(strip, channels, strip.shape[2], channels_last) for strip in (rows, cols)]


def _kept(rows: Tensor, cols: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The statistics, and the convolutions' outputs."""
    channels, positions = weight.shape[0], rows.shape[0] * (rows.shape[2] + cols.shape[2])
    statistics = weight.new_empty(4, channels, dtype=torch.float32)
    return statistics, statistics.new_empty(positions, channels)


def on_gpu(x: Tensor) -> bool:
    """Whether the GPU's kernels get this map. Only they take 16-bit parameters, or the whole ReLU form."""
    return x.is_cuda


def _transposes(x: Tensor) -> bool:
    """Whether sums over this map come out channels_last although it is not: tensor cores are fed that way."""
    return on_gpu(x) and not is_channels_last(x)


def _empty_sums(x: Tensor) -> tuple[Tensor, Tensor]:
    _, channels, height, width = x.shape
    channels_last = _transposes(x) or is_channels_last(x)
    return empty_strip(x, channels, height, channels_last), empty_strip(x, channels, width, channels_last)


def _pool(x: Tensor, rows: Tensor, cols: Tensor) -> None:
    compiled = kernels.compiled()
    (compiled.strip_pool_channels_last if _transposes(x) else compiled.strip_pool)(x, rows, cols)


class _WithNorms(Op):
    live: ClassVar[bool]

    def updates(self, branch: Branch) -> Branch:
        """The branch for a kernel, which updates the running statistics if it gets their count."""
        if not self.live:
            return branch._replace(batches=None)
        mark_counted(branch.batches)
        return branch

    def as_in_forward(self, first: Branch, second: Branch, statistics: Tensor) -> tuple[Any, ...]:
        """Saved branches have no running statistics, so that a second forward updates and depends on none."""
        if self.live:
            return *first, *second
        mean1, var1, mean2, var2 = statistics.to(first.scale.dtype)
        return *first._replace(mean=mean1, var=var1), *second._replace(mean=mean2, var=var2)


def _too_few_positions(batch: int, height: int, width: int) -> str | None:
    return "each strip needs two positions" if batch * height < 2 or batch * width < 2 else None


def _per_input(needs: Needs, before: int, gradients: Sequence[Tensor]) -> Gradients:
    """Spreads the gradients of the first inputs, of `_LEARNED` and of later inputs over all inputs."""
    unlearned = [None] * (_FIELDS - 3)
    first, second = before + 3, before + 6
    spread = [*gradients[:first], *unlearned, *gradients[first:second], *unlearned, *gradients[second:], None]
    return [gradient if need else None for gradient, need in zip(spread, needs, strict=True)]


class _Branches(_WithNorms):
    schema = f"strip_branches(Tensor rows, Tensor cols, {_LIVE}, float eps) -> {_tensors(4)}"
    toolkit = "triton"
    live = True
    batched_inputs = 2
    length_axes = (2,)
    results = 2
    kept_outputs = (2, 3)
    dropped_inputs = _running_inputs(before=2)

    def check(self, rows: Tensor, cols: Tensor, *_: Any) -> None:
        check_crossing(rows, cols)  # the kernels check the parameters

    def unsupported(self, rows: Tensor, cols: Tensor, *_: Any) -> str | None:
        return _too_few_positions(rows.shape[0], rows.shape[2], cols.shape[2])

    def reference(self, rows: Tensor, cols: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        first, second, (eps,) = _two_branches(rest)
        return reference.branch(rows, first, self.live, eps), reference.branch(cols, second, self.live, eps)

    def allocate(self, rows: Tensor, cols: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
        return *_like_strips(rows, cols, weight.shape[0]), *_kept(rows, cols, weight)

    def launch(self, rows: Tensor, cols: Tensor, *rest: Any) -> None:
        first, second, (eps, *outputs) = _two_branches(rest)
        branches = *self.updates(first), *self.updates(second)
        kernels.triton_or_cpu("strips", rows).strip_branches(rows, cols, *branches, None, None, eps, *outputs)

    def backward(
        self,
        needs: Needs,
        row_grad: Tensor,
        col_grad: Tensor,
        rows: Tensor,
        cols: Tensor,
        *rest: Any,
    ) -> Gradients:
        first, second, (eps, statistics, convolved) = _two_branches(rest)
        if torch.is_grad_enabled():  # create_graph=True
            inputs = rows, cols, *self.as_in_forward(first, second, statistics), eps
            return reference_gradients(self, needs, (row_grad, col_grad), inputs)
        first_needs, second_needs, _ = _two_branches(needs[2:])
        gradients = _branches_backward(
            row_grad, col_grad, rows, cols, *first.learned(), *second.learned(),
            self.live, eps, statistics, convolved, first_needs.weight or second_needs.weight,
        )  # fmt: skip
        return _per_input(needs, 2, gradients)


class _FrozenBranches(_Branches):
    schema = f"frozen_strip_branches(Tensor rows, Tensor cols, {_FROZEN}, float eps) -> {_tensors(4)}"
    live = False


class _Layer(_WithNorms):
    # Outputs: the result, the statistics, the convolutions' outputs, the pooled strips and the gate's strips.
    schema = f"strip_layer(Tensor x, {_LIVE}, Tensor mix, Tensor bias, float eps) -> {_tensors(7)}"
    toolkit = "both"
    live = True
    batched_inputs = 1
    kept_outputs: ClassVar[tuple[int, ...]] = (1, 2, 3, 4, 5, 6)
    dropped_inputs = _running_inputs(before=1)

    def check(self, x: Tensor, *_: Any) -> None:
        check_map("x", x)  # the kernels check the parameters

    def unsupported(self, x: Tensor, *_: Any) -> str | None:
        return _too_few_positions(x.shape[0], x.shape[2], x.shape[3])

    def reference(self, x: Tensor, *rest: Any) -> Tensor:
        first, second, (mix, bias, eps) = _two_branches(rest)
        return reference.layer(x, first, second, mix, bias, self.live, eps)

    def allocate(self, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
        pooled = _empty_sums(x)
        return empty_map(x), *_kept(*pooled, weight), *pooled, *empty_strips(x)

    def launch(self, x: Tensor, *rest: Any) -> None:
        first, second, (mix, bias, eps, out, statistics, convolved, rows, cols, *logits) = _two_branches(rest)
        _pool(x, rows, cols)
        kernels.triton_or_cpu("strips", x).strip_branches(
            rows,
            cols,
            *self.updates(first),
            *self.updates(second),
            mix,
            bias,
            eps,
            *logits,
            statistics,
            convolved,
        )
        kernels.compiled().strip_gate(x, *logits, False, 0.0, None, None, out)

    def backward(self, needs: Needs, grad: Tensor, x: Tensor, *rest: Any) -> Gradients:
        first, second, (mix, bias, eps, statistics, *kept) = _two_branches(rest)
        if torch.is_grad_enabled():  # create_graph=True
            inputs = x, *self.as_in_forward(first, second, statistics), mix, bias, eps
            return reference_gradients(self, needs, (grad,), inputs)
        first_needs, second_needs, (mix_needs, _, _) = _two_branches(needs[1:])
        gradients = self.gradients(
            grad, x, *first.learned(), *second.learned(), mix, bias,
            self.live, eps, statistics, *kept, first_needs.weight or second_needs.weight or mix_needs,
        )  # fmt: skip
        return _per_input(needs, 1, gradients)

    def gradients(self, *arguments: Any) -> Sequence[Tensor]:
        return _layer_backward(*arguments)


class _FrozenLayer(_Layer):
    schema = f"frozen_strip_layer(Tensor x, {_FROZEN}, Tensor mix, Tensor bias, float eps) -> {_tensors(7)}"
    live = False


def off_the_corner(x: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Inputs that keep each channel on one side of the ReLU's corner, where either slope would be right."""
    first, second, later = _two_branches(rest)
    first, second = (b._replace(scale=b.scale / 32, shift=b.shift / 32) for b in (first, second))
    signs = torch.arange(len(first.shift), device=x.device) % 2 * 2 - 1
    return x, *first._replace(shift=first.shift + signs), *second, *later


class _ReluLayer(_Layer):
    # Outputs: those of `_Layer` up to the pooled strips, then the norms' and the logits.
    schema = f"strip_relu_layer(Tensor x, {_LIVE}, Tensor mix, Tensor bias, float eps) -> {_tensors(8)}"
    kept_outputs = (1, 2, 3, 4, 5, 6, 7)

    def unsupported(self, x: Tensor, *rest: Any) -> str | None:
        *_, mix, _bias, _eps = rest
        if mix.shape[1] != x.shape[1]:
            return "the branches must keep the number of channels"
        if not on_gpu(x) or x.dtype == torch.float32:
            return "x must be a 16-bit map on a GPU"
        if x.shape[0] * x.shape[2] * x.shape[3] >= 2**30:
            return "x must have under 2^30 pixels"
        return super().unsupported(x)

    def reference(self, x: Tensor, *rest: Any) -> Tensor:
        first, second, (mix, bias, eps) = _two_branches(rest)
        return reference.relu_layer(x, first, second, mix, bias, self.live, eps)

    def trial_kernel(self, *inputs: Any) -> Tensor:
        return self.run_kernel(*off_the_corner(*inputs))

    def trial_reference(self, *inputs: Any) -> Tensor:
        return self.run_reference(*off_the_corner(*inputs))

    def allocate(self, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
        pooled = _empty_sums(x)
        return empty_map(x), *_kept(*pooled, weight), *pooled, *_empty_sums(x), empty_map(x)

    def launch(self, x: Tensor, *rest: Any) -> None:
        first, second, later = _two_branches(rest)
        mix, bias, eps, out, statistics, convolved, rows, cols, *normed, logits = later
        triton, branches = kernels.triton("strips"), (*self.updates(first), *self.updates(second))
        _pool(x, rows, cols)
        triton.strip_branches(rows, cols, *branches, None, None, eps, *normed, statistics, convolved)
        triton.relu_gate(x, *normed, mix, bias, out, logits)

    def gradients(self, *arguments: Any) -> Sequence[Tensor]:
        return _relu_layer_backward(*arguments)


class _FrozenReluLayer(_ReluLayer):
    schema = (
        f"frozen_strip_relu_layer(Tensor x, {_FROZEN}, Tensor mix, Tensor bias, float eps) -> {_tensors(8)}"
    )
    live = False


RELU_LAYER, FROZEN_RELU_LAYER = _ReluLayer(), _FrozenReluLayer()
BRANCHES, FROZEN_BRANCHES = _Branches(), _FrozenBranches()
LAYER, FROZEN_LAYER = _Layer(), _FrozenLayer()


def _empty_gradients(parameters: Sequence[Tensor], weights: bool) -> list[Tensor]:
    """Unless the convolutions' `weights` want gradients, theirs have no elements."""
    return [torch.empty_like(p) if weights or p.dim() == 1 else p.new_empty(0) for p in parameters]


def _to_fill(gradients: Sequence[Tensor]) -> list[Tensor | None]:
    return [g if g.numel() else None for g in gradients]


def _allocate_branches_backward(
    row_grad: Tensor, col_grad: Tensor, rows: Tensor, cols: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    *learned, _live, _eps, _statistics, _convolved, weights = rest
    return *_like_strips(rows, cols, rows.shape[1]), *_empty_gradients(learned, weights)


def _launch_branches_backward(
    row_grad: Tensor, col_grad: Tensor, rows: Tensor, cols: Tensor,
    weight1: Tensor, scale1: Tensor, shift1: Tensor, weight2: Tensor, scale2: Tensor, shift2: Tensor,
    live: bool, eps: float, statistics: Tensor, convolved: Tensor, weights: bool, *gradients: Tensor,
) -> None:  # fmt: skip
    kernels.triton_or_cpu("strips", rows).strip_branches_backward(
        row_grad, col_grad, rows, cols, weight1, scale1, shift1, weight2, scale2, shift2, None,
        live, eps, statistics, convolved, *_to_fill(gradients), None, None,
    )  # fmt: skip


_branches_backward = Kernel(
    f"strip_branches_backward(Tensor row_grad, Tensor col_grad, Tensor rows, Tensor cols, {_LEARNED}, "
    f"bool live, float eps, Tensor statistics, Tensor convolved, bool weights) -> {_tensors(8)}",
    _allocate_branches_backward,
    _launch_branches_backward,
    toolkit="triton",
)


def _allocate_layer_backward(grad: Tensor, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    learned, weights = rest[:8], rest[-1]  # those of `_LEARNED`, mix and bias
    check_map("x", x)
    return empty_map(x), *_empty_gradients(learned, weights)


def _launch_layer_backward(
    grad: Tensor, x: Tensor,
    weight1: Tensor, scale1: Tensor, shift1: Tensor, weight2: Tensor, scale2: Tensor, shift2: Tensor,
    mix: Tensor, bias: Tensor, live: bool, eps: float, statistics: Tensor, convolved: Tensor,
    rows: Tensor, cols: Tensor, row_logits: Tensor, col_logits: Tensor, weights: bool,
    dx: Tensor, *gradients: Tensor,
) -> None:  # fmt: skip
    compiled, dlogits, dpooled = kernels.compiled(), _empty_sums(x), empty_strips(x)
    grad = grad.contiguous(memory_format=format_of(x))  # two kernels read it
    reduce = compiled.strip_gate_backward_channels_last if _transposes(x) else compiled.strip_gate_backward
    reduce(grad, x, row_logits, col_logits, False, *dlogits)
    kernels.triton_or_cpu("strips", x).strip_branches_backward(
        *dlogits, rows, cols, weight1, scale1, shift1, weight2, scale2, shift2, mix,
        live, eps, statistics, convolved, *dpooled, *_to_fill(gradients),
    )  # fmt: skip
    compiled.strip_gate(grad, row_logits, col_logits, False, 0.0, *dpooled, dx)


_layer_backward = Kernel(
    f"strip_layer_backward(Tensor grad, Tensor x, {_LEARNED}, Tensor mix, Tensor bias, bool live, "
    "float eps, Tensor statistics, Tensor convolved, Tensor rows, Tensor cols, Tensor row_logits, "
    f"Tensor col_logits, bool weights) -> {_tensors(9)}",
    _allocate_layer_backward,
    _launch_layer_backward,
    toolkit="both",
)


def _launch_relu_layer_backward(
    grad: Tensor, x: Tensor,
    weight1: Tensor, scale1: Tensor, shift1: Tensor, weight2: Tensor, scale2: Tensor, shift2: Tensor,
    mix: Tensor, bias: Tensor, live: bool, eps: float, statistics: Tensor, convolved: Tensor,
    rows: Tensor, cols: Tensor, row_normed: Tensor, col_normed: Tensor, logits: Tensor, weights: bool,
    dx: Tensor, *gradients: Tensor,
) -> None:  # fmt: skip
    compiled, triton = kernels.compiled(), kernels.triton("strips")
    dhidden, dnormed, dpooled = empty_channels_last(x, x.shape), _empty_sums(x), empty_strips(x)
    *dlearned, dmix, dbias = _to_fill(gradients)
    grad = grad.contiguous(memory_format=format_of(x))  # two kernels read it
    triton.relu_gate_backward(grad, x, logits, row_normed, col_normed, mix, dhidden, dmix, dbias)
    compiled.strip_relu_backward(dhidden, row_normed, col_normed, *dnormed)
    triton.strip_branches_backward(
        *dnormed, rows, cols, weight1, scale1, shift1, weight2, scale2, shift2, None,
        live, eps, statistics, convolved, *dpooled, *dlearned, None, None,
    )  # fmt: skip
    compiled.map_gate(grad, logits, *dpooled, dx)


_relu_layer_backward = Kernel(
    f"strip_relu_layer_backward(Tensor grad, Tensor x, {_LEARNED}, Tensor mix, Tensor bias, bool live, "
    "float eps, Tensor statistics, Tensor convolved, Tensor rows, Tensor cols, Tensor row_normed, "
    f"Tensor col_normed, Tensor logits, bool weights) -> {_tensors(9)}",
    _allocate_layer_backward,
    _launch_relu_layer_backward,
    toolkit="both",
)
