"""Wrong arguments get an error that names them, at every level that torch.ops exposes."""

import pytest
import torch

import gazeops
from tests.ops.harness import SPECS, assert_kernels_check_their_tensors, results

FAULTS = {
    "rank": lambda x: x[None],
    "integers": lambda x: x.long(),
    "shape": lambda x: torch.cat([x, x]),
    "dtype": lambda x: x.double(),
    "device": lambda x: x.to("meta"),
}
each_spec = pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)


@each_spec
@pytest.mark.parametrize("fault", FAULTS)
def test_the_error_names_the_argument(spec, fault):
    if len(spec.arguments) == 1 and fault not in ("rank", "integers"):
        fault = "rank"  # a lone tensor has nothing to disagree with
    for index, name in enumerate(spec.arguments):
        inputs = spec.inputs()
        inputs[index] = FAULTS[fault](inputs[index])
        for call in (spec.function, lambda *xs: spec.op.torch_op(*xs, *spec.constants)):
            with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
                call(*inputs)


@each_spec
def test_raw_kernels_check_every_tensor(spec, monkeypatch):
    assert_kernels_check_their_tensors(lambda: results(spec.function, spec.inputs()), monkeypatch)


def test_unknown_backend():
    with pytest.raises(ValueError, match="auto, native, reference"), gazeops.use_backend("fast"):
        pass
