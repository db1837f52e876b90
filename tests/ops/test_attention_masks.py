"""`attn_mask` in each of its kinds. The common op tests have one more, a bias that the heads share."""

import contextlib
import itertools

import pytest
import torch

import gazeops
from gazeops import extension
from gazeops.benchmarks.memory import peak_bytes
from gazeops.ops import kernels
from gazeops.ops.attention import ATTENTION, PACKED_ATTENTION
from gazeops.select import trial
from gazeops.select.calls import Call
from tests.ops.harness import assert_accurate, assert_close, for_each, reference, results
from tests.ops.specs.attention import attention as definition
from tests.ops.specs.attention import masked_attention
from tests.ops.test_attention_paths import HEADS, SPEC, kernel_on_threads
from tests.ops.test_kernels import misaligned, transposed
from tests.threads import using_threads

everywhere = for_each(["attention"])
on_real_devices = for_each(["attention"], emulated=False)
# For each of [B, heads, N, M], whether the mask has that axis.
each_broadcast = pytest.mark.parametrize(
    "axes", list(itertools.product((0, 1), repeat=4)), ids=lambda axes: "".join(map(str, axes))
)
SIZE = 2, 2, 19, 21, 16, 8  # B, heads, N, M, D, Dv


def bias_for(size, axes=(1, 1, 1, 1), dtype=torch.float32, device="cpu"):
    shape = [n if has else 1 for n, has in zip(size[:4], axes, strict=True)]
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def under(mask):
    return lambda q, k, v: masked_attention(q, k, v, mask)


def packed(qkv, attn_mask):
    return gazeops.packed_attention(qkv, attn_mask=attn_mask)


@everywhere
@each_broadcast
def test_every_broadcast(spec, target, axes):
    inputs, bias = spec.inputs(SIZE, device=target.device), bias_for(SIZE, axes, device=target.device)
    assert_accurate(masked_attention, [*inputs, bias])
    if not target.emulated or sum(axes) == 3:
        assert_accurate(under(bias > -0.5), inputs)


@on_real_devices
@pytest.mark.parametrize("shape", [(), (21,), (19, 21), (2, 19, 21)], ids=str)
def test_missing_axes_are_the_first_ones(spec, target, shape):
    inputs = [*spec.inputs(SIZE, device=target.device), torch.randn(shape, device=target.device)]
    torch.testing.assert_close(results(masked_attention, inputs), results(definition, inputs))


@everywhere
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("in_float32", [False, True])
def test_a_bias_in_either_dtype(spec, target, dtype, in_float32):
    inputs, bias = spec.inputs(SIZE, dtype, target.device), bias_for(SIZE, (0, 1, 1, 1), dtype, target.device)

    def attend(q, k, v, bias):
        return masked_attention(q, k, v, bias.float() if in_float32 and q.dtype == dtype else bias)

    assert_accurate(attend, [*inputs, bias])


@everywhere
@pytest.mark.parametrize(
    "relayout",
    [transposed, misaligned, lambda x: x.repeat(1, 1, 1, 2)[..., ::2], lambda x: x[:, :, :1].expand(x.shape)],
    ids=["transposed", "misaligned", "sliced", "expanded"],
)
def test_a_boolean_mask_of_any_strides(spec, target, relayout):
    sees = relayout(bias_for(SIZE, device=target.device) > -0.5)
    assert_accurate(under(sees), spec.inputs(SIZE, device=target.device))


def awkward_keys(device):
    """Of 70 keys, which fill several tiles, the first four queries see none, the last, the first, and all."""
    sees = bias_for((1, 1, 9, 70), device=device) > 0
    sees[..., :3, :], sees[..., 1, -1], sees[..., 2, 0], sees[..., 3, :] = False, True, True, True
    return sees


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_hidden_keys_count_for_nothing_and_a_query_with_no_key_gives_zeros(spec, target, dtype):
    size, sees = (1, 2, 9, 70, 16, 16), awkward_keys(target.device)
    inputs = [*spec.inputs(size, dtype, target.device), bias_for(size, (0, 0, 1, 1), dtype, target.device)]

    def attend(q, k, v, bias):
        return masked_attention(q, k, v, bias.masked_fill(~sees, -torch.inf))

    if target.device == "cpu":  # on a GPU, what SDPA gives such a query depends on its back end
        assert_accurate(attend, inputs)
    inputs[3] = torch.zeros_like(inputs[3]).masked_fill(~sees, -torch.inf)
    *found, dbias = results(masked_attention, inputs)
    assert all(map(torch.equal, found, results(under(sees), inputs[:3])))
    out, dq = found[:2]
    assert not any(x.any() for x in (out[:, :, 0], dq[:, :, 0], dbias[~sees]))
    assert all(x.isfinite().all() for x in (*found, dbias))
    assert torch.equal(out[:, :, 1], inputs[2][:, :, -1])


@everywhere
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_lowest_number_in_place_of_minus_infinity(spec, target, dtype):
    """A query with no other score then weighs its keys alike, in backward too."""
    inputs = spec.inputs((1, 2, 9, 70, 16, 16), dtype, target.device)
    mask = torch.where(awkward_keys(target.device), 0, torch.finfo(dtype).min).to(dtype)
    exact = results(lambda *xs: definition(*xs, mask.double()), [x.double() for x in inputs])
    found = [x.double() for x in results(under(mask), inputs)]
    assert_close(found, exact, max(2 * torch.finfo(dtype).eps, 1e-5))


@everywhere
def test_nan_in_a_mask_stays_in_its_query(spec, target):
    inputs, bias = spec.inputs(SIZE, device=target.device), bias_for(SIZE, device=target.device)
    expected = masked_attention(*inputs, bias)
    bias[1, 0, 4, 20] = expected[1, 0, 4] = torch.nan
    torch.testing.assert_close(masked_attention(*inputs, bias), expected, rtol=0, atol=0, equal_nan=True)


@everywhere
def test_an_empty_batch_gives_the_bias_zeros(spec, target):
    inputs = [
        *spec.inputs((0, *SIZE[1:]), device=target.device),
        bias_for(SIZE, (0, 1, 1, 1), device=target.device),
    ]
    assert torch.equal(results(masked_attention, inputs)[-1], torch.zeros_like(inputs[3]))


@for_each(["packed_attention"])
def test_packed(spec, target):
    (qkv,) = spec.inputs((3, 49, 2, 32), device=target.device)
    bias = bias_for((3, 2, 49, 49), (0, 1, 1, 1), device=target.device)
    assert_accurate(packed, [qkv, bias])
    assert_accurate(lambda qkv: packed(qkv, bias[0, 0] > 0), [qkv[:1]])


@for_each(["packed_attention"], emulated=False)
def test_packed_passes_opcheck_and_compiles(spec, target):
    (qkv,), bias = spec.inputs(device=target.device), bias_for((1, 2, 7, 7), device=target.device)
    for mask in (bias > 0, bias.requires_grad_()):
        report = torch.library.opcheck(PACKED_ATTENTION.torch_op, (qkv.requires_grad_(), mask, 0.25))
        assert set(report.values()) == {"SUCCESS"}

    def attend(qkv, bias):
        return packed(qkv, bias[0]) + packed(qkv, bias[0, 0] > 0)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(results(compiled, [qkv, bias]), results(attend, [qkv, bias]))


@pytest.mark.parametrize("count", [1, 3, 64])
@pytest.mark.parametrize("size", [*HEADS.values(), (5, 3, 49, 49, 8, 8)], ids=[*HEADS, "windows"])
def test_each_way_of_cutting_up_the_work_is_accurate_and_repeatable(size, count):
    function, inputs = kernel_on_threads(count, masked_attention), SPEC["attention"].inputs(size)
    for axes in [(1, 1, 1, 1), (0, 1, 1, 1), (0, 0, 1, 1), (1, 0, 0, 1)]:
        biased = [*inputs, bias_for(size, axes)]
        assert_accurate(function, biased)
        assert all(map(torch.equal, results(function, biased), results(function, biased)))


@on_real_devices
def test_a_bias_shared_by_many_windows(spec, target):
    size = 5000, 1, 8, 12, 8, 8
    inputs = [*spec.inputs(size, device=target.device), bias_for(size, (0, 1, 1, 1), device=target.device)]
    assert_accurate(masked_attention, inputs)


@everywhere
@pytest.mark.parametrize("axes", [(0, 1, 1, 1), (0, 0, 0, 1)], ids=str)
def test_runs_of_several_terms_in_several_tiles(spec, target, axes, monkeypatch):
    if target.name != "cpu":
        monkeypatch.setattr(kernels.triton("attention"), "FULL_GPU", 7)
    size = 3, 2, 65, 33, 16, 16
    inputs = [
        *spec.inputs(size, torch.float16, target.device),
        bias_for(size, axes, torch.float16, target.device),
    ]
    assert_accurate(masked_attention, inputs)


@on_real_devices
@pytest.mark.parametrize("axes", [(0, 1, 1, 1), (1, 0, 0, 1)], ids=str)
def test_nothing_as_large_as_the_scores_is_allocated(spec, target, axes):
    size = 1024 if target.device == "cuda" else 64, 3, 100, 100, 8, 8
    inputs = [*spec.inputs(size, device=target.device), bias_for(size, axes, device=target.device)]
    inputs, grad = [x.requires_grad_() for x in inputs], torch.ones_like(inputs[0])
    with using_threads(2):
        peak = peak_bytes(lambda: torch.autograd.grad(masked_attention(*inputs), inputs, grad), grad.device)
    working = peak - grad.nbytes - sum(x.nbytes for x in inputs)
    assert 0 < working < 4 * torch.Size(size[:4]).numel() / 4


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize("op", [ATTENTION, PACKED_ATTENTION], ids=lambda op: op.name)
def test_the_trial_shortens_a_mask_and_notices_if_it_is_ignored(op, boolean, monkeypatch):
    monkeypatch.setattr(trial, "_LONGEST_SIDES", (8,))
    monkeypatch.setattr(trial, "_CHECKED_ELEMENTS", 1)
    shapes = [(5, 2, 70, 8)] * 3 if op is ATTENTION else [(5, 70, 3, 2, 8)]
    mask = torch.ones(5, 1, 1, 70, dtype=torch.bool) if boolean else torch.ones(1, 2, 70, 70)
    call = Call.of(op.name, [*(torch.ones(shape, requires_grad=True) for shape in shapes), mask, 0.25])

    def outcome():
        return trial.check(op, call, torch.device("cpu"), contextlib.nullcontext).outcome

    assert outcome() == "right"
    monkeypatch.setattr(op, "trial_kernel", lambda *xs: op.run_kernel(*xs[:-2], None, xs[-1]))
    assert outcome() == "wrong"


def test_auto_takes_a_small_call_only_where_a_mask_with_a_gradient_slows_sdpa():
    q, bias = torch.ones(1, 3, 49, 32), torch.ones(1, 3, 49, 49)
    with gazeops.use_backend("auto"), using_threads(1):
        assert not ATTENTION.takes(q, q, q, bias, 1.0)
        takes = ATTENTION.takes(q, q, q, bias.requires_grad_(), 1.0)
    assert takes == (extension.instruction_set != "baseline")


def test_float64_with_a_float32_mask():
    inputs, bias = SPEC["attention"].inputs(SIZE, torch.float64), bias_for(SIZE)
    torch.testing.assert_close(reference(under(bias))(*inputs), definition(*inputs, bias))


@pytest.mark.parametrize(
    "mask",
    [torch.ones(19, 20), torch.ones(3, 1, 1), torch.ones(19, 21).half(), torch.ones(19, 21).byte(), [True]],
)
@pytest.mark.parametrize("backend", ["auto", "native", "reference"])
def test_a_wrong_mask_is_named(mask, backend):
    with gazeops.use_backend(backend), pytest.raises((TypeError, ValueError), match="attn_mask must"):
        masked_attention(*SPEC["attention"].inputs(SIZE), mask)


def test_a_boolean_mask_has_no_gradient_through_torch_ops():
    inputs = [*SPEC["attention"].inputs(SIZE), bias_for(SIZE) > 0]
    out, lse = ATTENTION.torch_op(*inputs, 1.0)
    with pytest.raises(ValueError, match="additive attn_mask"):
        torch.ops.gazeops.attention_backward(out, *inputs, out, lse, 1.0, True)
