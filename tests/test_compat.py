"""Each private name of torch that we use still means what we take it to. Also run under the oldest torch."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gazeops import compat, extension

X = torch.ones(2)


class Watcher(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        return op(*arguments, **options or {})


class Subclass(torch.Tensor):
    pass


def test_who_watches_a_call():
    assert not compat.is_watched((X, nn.Parameter(X), None, 1.0, 2, True, "sum"))
    assert compat.is_watched((X, X.as_subclass(Subclass)))
    assert compat.is_watched((X.to("meta"),))
    for watcher in (Watcher(), torch.autograd.profiler.profile()):
        with watcher:
            assert compat.is_watched((X,))


def test_a_compilers_tensor_is_fake():
    with torch._subclasses.FakeTensorMode():
        assert compat.is_fake(torch.ones(2))
    assert not compat.is_fake(X)


def test_compiling_is_watching_but_not_exporting():
    class Flags(nn.Module):
        def forward(self, x):
            return x * compat.is_watched((x,)) + 2 * compat.is_exporting()

    assert torch.compile(Flags(), backend="eager", fullgraph=True)(X)[0] == 1
    assert torch.export.export(Flags(), (X,)).module()(X)[0] == 3
    assert Flags()(X)[0] == 0


def test_transforms_and_autocast_are_seen():
    assert not compat.transforms_gradients()
    assert torch.vmap(lambda x: x * compat.transforms_gradients())(X).all()
    with forward_ad.dual_level():
        assert compat.transforms_gradients()
    assert not compat.any_autocast()
    with torch.autocast("cpu"):
        assert compat.any_autocast()


def test_autograds_inner_calls():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    leaf = X.clone().requires_grad_()
    assert (compat.records_gradients((None, X)), compat.records_gradients((None, X, leaf))) == (False, True)
    assert torch.autograd.grad(compat.bare_apply(Double)(leaf).sum(), leaf)[0].tolist() == [2, 2]
    with compat.below_autograd():
        assert not (leaf * 2).requires_grad


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_every_kind_of_hook_is_found(kind):
    layer = nn.ReLU()
    for register in (
        getattr(layer, f"register_{kind}_hook"),
        getattr(nn.modules.module, f"register_module_{kind}_hook"),
    ):
        with register(lambda *_: None):
            assert compat.has_hooks(layer)
        assert not compat.has_hooks(layer)


def test_a_compiled_module_and_a_checkpoint_are_seen():
    layer, seen = nn.ReLU(), []
    assert not compat.is_compiled(layer)
    layer.compile(backend="eager")
    assert compat.is_compiled(layer)

    def function(x):
        seen.append(compat.hooks_saved_tensors())
        return x.sin()

    checkpoint(function, X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    function(X)
    assert seen == [True, True, False]


def test_a_modules_tables_follow_it():
    layer = nn.BatchNorm2d(2)
    children, parameters, buffers = compat.tables_of(layer)
    layer.inner, layer.bias = nn.ReLU(), None
    assert (list(children), parameters["bias"]) == (["inner"], None)
    assert buffers["running_mean"] is layer.running_mean


def test_the_cpus_features_are_those_that_linux_lists():
    with open("/proc/cpuinfo") as info:
        flags = info.read().split()
    assert (compat.cpu_has_bfloat16(), compat.cpu_has_amx()) == ("avx512_bf16" in flags, "amx_tile" in flags)


def test_the_names_that_only_a_gpu_or_a_counter_calls():
    assert compat.argument_names(torch.ops.gazeops.strip_pool.default) == ["x", "channels_last"]
    assert callable(torch.cuda._sleep)


def test_importing_gazeops_probes_no_cpu():
    probes = "torch.cpu._is_amx_tile_supported = torch.cpu._is_avx512_bf16_supported"
    script = f"import torch; {probes} = None; import gazeops"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_compilers_cache_is_kept_apart_by_the_ops_source(tmp_path, monkeypatch):
    assert extension.fingerprint("ops/**/*.py") in torch.compiler.config.cache_key_tag
    monkeypatch.setattr(extension, "_FOLDER", tmp_path)
    (op := tmp_path / "ops/one/op.py").parent.mkdir(parents=True)
    found = set()
    for source in ("one backward", "another backward"):
        op.write_text(source)
        found.add(extension.fingerprint.__wrapped__("ops/**/*.py"))
    assert len(found) == 2
