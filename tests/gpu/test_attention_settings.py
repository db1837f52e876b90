"""Every candidate can hold the calls that it is offered for, and the defaults fill an H100."""

import itertools

import pytest
import torch

import gazeops
from gazeops.ops.attention.triton_settings import for_planar_rows, launches_for

pytest.importorskip("triton")
from gazeops.benchmarks import counts, machine_code
from gazeops.benchmarks.absent_gpu import compiling_for

pytestmark = pytest.mark.usefixtures("unfilled_tensors")
on_hopper = pytest.mark.parametrize("architecture", [90])
SIZES = [size + more for size in (16, 32, 64, 128, 256, 1024) for more in (0, 1)]


@pytest.mark.parametrize(("hopper", "masked"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_candidates_hold_their_calls(dtype, hopper, masked):
    offered = {}
    for width, v_width, length in itertools.product([s for s in SIZES if s <= 256], SIZES, SIZES):
        forward, backward = launches_for(dtype, "ieee", hopper, width, v_width, length, masked)
        for name, candidates in (forward, backward):
            assert offered.setdefault(name, candidates) == candidates
            assert all(width <= s.width for s in candidates.values())
        default = next(iter(backward.candidates.values()))
        for s in (*backward.candidates.values(), for_planar_rows(default, 1, True)):
            assert s.dv != "held" or v_width <= s.v_width
            assert s.dv != "streamed" or length <= s.queries
            assert s.dq_apart or length <= 1024 or dtype == torch.float32


@on_hopper
@pytest.mark.parametrize("layout", counts.LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 512, 97, 97), (1, 512, 129, 257)], ids=str)
def test_wide_values_give_each_multiprocessor_two_programs(architecture, shape, layout):
    assert counts.count_criss_cross(shape, layout).fewest_backward_programs >= 2 * 132


@on_hopper
@pytest.mark.parametrize(("shape", "most"), [((16, 64, 112, 112), 0), ((2, 512, 97, 97), 2)], ids=str)
def test_nchw_takes_one_temporary_of_vs_size_each_way_and_none_in_pieces(architecture, shape, most):
    assert counts.count_criss_cross(shape, "NCHW").temporaries_as_large_as_v <= most


@on_hopper
def test_the_default_backward_of_64_channel_heads_fits_16_warps(architecture):
    qkv = torch.empty(2, 197, 3, 6, 64, dtype=torch.bfloat16, requires_grad=True)
    with compiling_for(architecture) as launches:
        out = gazeops.packed_attention(qkv)
        out.backward(torch.empty_like(out))
    backward = launches[-1].compiled
    registers, spilled = machine_code.resources(backward.asm["cubin"])
    assert (backward.name, spilled) == ("backward", 0)
    assert counts.resident_warps(backward.metadata.num_warps, registers, backward.metadata.shared) >= 16
    code = machine_code.disassemble(backward.asm["cubin"])
    assert machine_code.barriers_a_turn(code) <= 3
    # Short of registers, ptxas does not spill but waits for each product before it starts the next.
    products, waits = (sum(x.opcode.startswith(name) for x in code) for name in ("HGMMA", "WARPGROUP.DEPBAR"))
    assert waits < products / 2
