"""ptxas makes neither of its known faults in the Hopper code of any candidate setting."""

import pytest

pytest.importorskip("triton")
from gazeops.benchmarks.machine_code import disassemble, disassemble_all, parse
from tests.gpu import lint
from tests.gpu.benchmark_calls import attention_binaries
from tests.gpu.calls import CALLS, binaries_of

pytestmark = pytest.mark.parametrize("architecture", [90])


def assert_clean(launches):
    codes = disassemble_all([launch.compiled.asm["cubin"] for launch in launches])
    found = [f"{x}: {fault}" for x, code in zip(launches, codes, strict=True) for fault in lint.faults(code)]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("name", CALLS)
def test_every_candidate_is_clean(architecture, name):
    assert_clean(binaries_of(CALLS[name], architecture))


@pytest.mark.thorough
@pytest.mark.usefixtures("unfilled_tensors")
def test_attention_is_clean_at_the_benchmark_shapes(architecture):
    assert_clean(attention_binaries(architecture))


@pytest.fixture
def code(architecture):
    """Of the forward for 197 tokens, in which the faults below are planted."""
    return disassemble(binaries_of(CALLS["vit"], architecture)[0].compiled.asm["cubin"])


def without(code, unwanted):
    return [one._replace(opcode="NOP", operands=()) if unwanted(one) else one for one in code]


def test_an_unwritten_descriptor_is_found(code):
    register = max(lint.uniform_reads(next(one for one in code if one.opcode.startswith("HGMMA"))))
    found = lint.unwritten_reads(without(code, lambda one: register in lint.writes(one)))
    assert any("HGMMA" in fault and register in fault for fault in found)


def test_a_missing_wait_for_wgmma_is_found(code):
    assert lint.writes_under_wgmma(without(code, lambda one: one.opcode.startswith("WARPGROUP.DEPBAR")))


@pytest.mark.parametrize(("guard", "count"), [("", 1), ("@P0", 1), (None, 0)])
def test_a_write_that_a_branch_skips_does_not_count(architecture, guard, count):
    jump = "NOP" if guard is None else f"{guard} BRA 0x20"
    code = parse([jump, "ULDC.64 UR4, c[0x0][0x0]", "UIADD3 UR6, UP0, UR5, 0x20, URZ", "EXIT"])
    assert len(lint.unwritten_reads(code)) == count


@pytest.mark.parametrize(
    ("left_running", "register", "count"),
    [(0, "R11", 0), (1, "R11", 1), (1, "R31", 1), (1, "R12", 0), (1, "R7", 0)],
)
def test_a_wait_frees_only_the_registers_of_the_groups_it_covers(architecture, left_running, register, count):
    code = parse(
        [
            "HGMMA.64x16x16.F32.BF16 R16, R4, gdesc[UR4], R16, gsb0",
            "HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
            f"WARPGROUP.DEPBAR.LE gsb0, {left_running:#x}",
            f"MOV {register}, RZ",
            "EXIT",
        ]
    )
    assert len(lint.writes_under_wgmma(code)) == count
