"""The strip layers on their GPU kernels, with no GPU: Triton's under its interpreter, CUDA's on the host."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gazeops.ops import kernels
from gazeops.ops.strips import branches
from gazeops.select import trial
from gazeops.select.calls import Call
from gazeops.select.launches import choosing
from tests.nn.strip_layers import FORMATS, assert_accurate_layer, each_pair_of_formats, make, outcome
from tests.ops import cuda_host_target
from tests.ops.triton_target import interpreted

pytest.importorskip("triton")
pytestmark = pytest.mark.usefixtures("native_kernels_on_nan_filled_outputs")
NCHW, NHWC = FORMATS.values()
each_mode = pytest.mark.parametrize("training", [True, False], ids=["live", "frozen"])


@pytest.fixture(autouse=True)
def triton_launches():
    """The kernel, the number of programs and the settings of each launch."""
    launcher, seen = kernels.triton("strips"), []

    def launch(kernel, programs, tensors, numbers, settings):
        seen.append((kernel.__name__, programs, settings))
        launch.real(kernel, programs, tensors, numbers, settings)

    launch.real = launcher.launch
    with interpreted(), mock.patch.object(launcher, "launch", launch):
        yield seen


@contextlib.contextmanager
def as_on_a_gpu():
    with cuda_host_target.active(), mock.patch.object(branches, "on_gpu", return_value=True):
        yield


def branch_kernels(weight_format):
    reorder = ["reorder"] if weight_format == NCHW else []
    return [*reorder, "convolve", "normalise", "unmix", "unnormalise", "unconvolve"]


def not_running():
    return mock.patch.object(kernels.triton("strips").launch, "real", Names().ignore)


class Names(list):
    """Stands in for kernels. A Mock would keep their gradients, which autograd then copies."""

    def __getattr__(self, name):
        return lambda *_: self.append(name)


@each_pair_of_formats
@each_mode
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_layer_takes_ten_launches_at_most_on_a_small_map(
    memory_format, weight_format, training, dtype, triton_launches
):
    layer, x = make("gate", (3, 48, 23, 5), memory_format, weight_format=weight_format)
    with as_on_a_gpu():
        before = kernels.compiled().launches
        assert_accurate_layer(layer.train(training), x.to(dtype))
        assert kernels.compiled().launches - before == 4
    assert [name for name, *_ in triton_launches] == branch_kernels(weight_format)
    assert all(s.inputs_last for name, _, s in triton_launches if name.endswith("convolve"))


@each_pair_of_formats
@each_mode
@pytest.mark.parametrize(("channels", "side"), [(64, 112), (128, 56), (256, 28), (512, 14)])
def test_nothing_else_touches_data_and_each_launch_fills_the_gpu(
    memory_format, weight_format, training, channels, side, triton_launches
):
    torch.use_deterministic_algorithms(False)  # it fills new tensors
    layer = make("gate", (1, channels, 1, 1), weight_format=weight_format)[0].train(training)
    x, grad = (
        torch.empty(16, channels, side, side, dtype=torch.bfloat16, memory_format=memory_format)
        for _ in range(2)
    )
    called = Names()
    with (
        not_running(),
        mock.patch.object(kernels, "compiled", return_value=called),
        torch.profiler.profile() as profile,
    ):
        with torch.autocast("cpu", torch.bfloat16):
            out = layer(x.requires_grad_())
        out.backward(grad)
    ran = {event.name.removeprefix("aten::") for event in profile.events() if event.name.startswith("aten::")}
    assert {name for name in ran if "empty" not in name} <= {"detach"}
    assert called == ["strip_pool", "strip_gate", "strip_gate_backward", "strip_gate"]
    assert [name for name, *_ in triton_launches] == branch_kernels(weight_format)
    assert min(programs for _, programs, _ in triton_launches) >= 132


@pytest.mark.parametrize("kind", ["relu", "alone"])
@each_pair_of_formats
@each_mode
def test_the_relu_forms_get_the_fused_branches(kind, memory_format, weight_format, training, triton_launches):
    layer, x = make(kind, (2, 16, 5, 7), memory_format, weight_format=weight_format)
    assert_accurate_layer(layer.train(training), x)
    assert [name for name, *_ in triton_launches] == branch_kernels(weight_format)


def off_the_corner(layer):
    """Each channel stays on one side of the ReLU's corner, where rounding would pick the slope."""
    for norm in (layer.bn1, layer.bn2):
        norm.weight.data /= 8
        norm.bias.data = torch.tensor([1.0, -1, 1, 1]).repeat(len(norm.bias) // 4)
    return layer


@each_mode
@pytest.mark.parametrize("memory_format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("size", [(3, 48, 9, 8), (2, 144, 7, 5)], ids=str)  # one tile of channels, and more
def test_the_whole_relu_form(size, memory_format, training, triton_launches):
    layer, x = make("relu", size, memory_format)
    with as_on_a_gpu():
        assert_accurate_layer(off_the_corner(layer).train(training), x.half())
    assert sum(name.startswith("relu") for name, *_ in triton_launches) == 3


@pytest.mark.parametrize("kind", ["gate", "relu"])
@each_mode
def test_a_layer_that_was_cast_to_16_bits(kind, training, triton_launches):
    layer, x = make(kind, (4, 32, 9, 11))
    with as_on_a_gpu():
        assert_accurate_layer(layer.bfloat16().train(training), x.bfloat16())
    assert {name for name, *_ in triton_launches} >= set(branch_kernels(NCHW))


def test_the_relu_forms_trial_is_not_failed_by_the_corner():
    layer, x = make("relu", (4, 32, 9, 11))
    with as_on_a_gpu(), mock.patch.object(branches.RELU_LAYER, "takes", return_value=False) as takes:
        layer.half()(x.half().requires_grad_())
        call = Call.of("strip_relu_layer", takes.call_args.args, "eager")
        verdict = trial.check(branches.RELU_LAYER, call, x.device, contextlib.nullcontext)
    assert verdict.outcome == "right", verdict


@pytest.mark.parametrize("candidate", [0, -1])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        ((6, 16, 1, 1), torch.float32),
        ((1, 32, 62, 63), torch.float16),  # a tile, and one position more
        ((2, 80, 2, 31), torch.float16),
        ((1, 256, 8, 9), torch.bfloat16),  # the weights' gradients take larger tiles
    ],
    ids=str,
)
def test_awkward_sizes_under_each_candidate(size, dtype, candidate):
    layer, x = make("gate", size, NHWC)
    with choosing(lambda launch, names: names[candidate]):
        assert_accurate_layer(layer, x.to(dtype))


@pytest.mark.parametrize("most_parts", [3, 64])
def test_long_sums_beside_a_large_mean(most_parts, monkeypatch):
    """With few parts, a program takes several tiles; with many, the parts are added in several turns."""
    monkeypatch.setattr(kernels.triton("strips"), "MAX_PARTIAL_SUMS", 16 * most_parts)
    layer, x = make("gate", (600, 16, 1, 1), NHWC)  # no neighbours, whose padding would add to the spread
    assert_accurate_layer(layer, x + 1000)


@pytest.mark.parametrize("frozen", [["conv1"], ["conv1", "conv2", "conv3"], [""]], ids=str)
def test_frozen_weights(frozen):
    layer, x = make("gate")
    for name in frozen:
        layer.get_submodule(name).requires_grad_(False)
    assert_accurate_layer(layer, x)


def test_nan_stays_in_its_sample_under_frozen_norms():
    layer, x = make("gate", (3, 16, 5, 7))
    x[1] = torch.nan
    found = outcome(layer.eval(), x)
    for name in ("out", "x"):
        assert found[name].isnan().flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("convolutions", [False, True])
def test_tf32_follows_the_setting_for_convolutions(dtype, convolutions, triton_launches):
    layer, x = make("gate")
    with not_running(), torch.backends.cudnn.flags(enabled=True, allow_tf32=convolutions):
        outcome(layer, x.to(dtype))
    expected = "tf32" if convolutions and dtype == torch.float32 else "ieee"
    assert {settings.precision for *_, settings in triton_launches} == {expected}


@pytest.mark.parametrize("kind", ["gate", "alone"])
def test_branches_that_change_the_number_of_channels(kind):
    layer, x = make(kind, (2, 48, 5, 7))
    for conv in (layer.conv1, layer.conv2):
        conv.weight, conv.in_channels = torch.nn.Parameter(conv.weight[:, :16].clone()), 16
    if kind == "alone":
        assert_accurate_layer(layer, x[:, :16])
    else:
        with pytest.raises(ValueError, match="row_out must have shape"):
            layer(x[:, :16])


def test_the_relu_form_with_a_bottleneck():
    layer, x = make("relu", (2, 48, 5, 7))
    for conv in (layer.conv1, layer.conv2):
        conv.weight, conv.in_channels = torch.nn.Parameter(conv.weight[:, :16].clone()), 16
    layer.conv3 = torch.nn.Conv2d(48, 16, 1)
    with as_on_a_gpu():
        assert_accurate_layer(off_the_corner(layer), x[:, :16].half())


@pytest.mark.parametrize(
    ("kind", "dtype"), [("gate", None), ("relu", None), ("relu", torch.float16)], ids=str
)
def test_raw_ops_check_every_tensor(kind, dtype):
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            if op.name().startswith(
                ("gazeops::strip_layer", "gazeops::strip_relu_layer", "gazeops::strip_branches")
            ):
                calls.append((op, arguments))
            return op(*arguments, **(options or {}))

    layer, x = make(kind)
    with not_running(), as_on_a_gpu() if dtype else contextlib.nullcontext():
        with Recorder():
            outcome(layer, x.to(dtype))
        assert len(calls) == 2
        for op, arguments in calls:
            for index, x in enumerate(arguments):
                if not torch.is_tensor(x):
                    continue
                for broken in (x.short(), x[None], x.repeat_interleave(2, 1 if x.dim() > 1 else None)):
                    with (
                        torch.no_grad(),
                        pytest.raises((TypeError, ValueError, RuntimeError), match=r" must | but "),
                    ):
                        op(*arguments[:index], broken, *arguments[index + 1 :])
