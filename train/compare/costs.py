"""The networks behind a comparison's rows: their size, work and time for one face."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gazeops.errors import InputError
from gazeops.models import GazeModel, Inference, load_model
from gazeops.models.options import OWN
from gazeops.models.own import Network, name_of
from gazeops.models.preprocess import EYE_SIZE
from gazeops.timing import time_in_turns
from gazeops.train.compare.entries import Entry, checkpoint_of

type Networks = Network | Sequence[Network] | Mapping[str, Network] | None
ROUNDS = 9


def model_of(entry: Entry, given: Networks, device: torch.device) -> GazeModel:
    """The first seed's."""
    place = checkpoint_of(entry.runs[0])
    if place is None:
        raise InputError("it was evaluated from memory, and has no checkpoint")
    name = entry.runs[0].results["model"]
    return load_model(place, device, _network_for(entry, name, given) if name.startswith(OWN) else None)


def _network_for(entry: Entry, name: str, given: Networks) -> Network | None:
    if isinstance(given, Mapping):
        return given.get(entry.name)
    networks: list[Any] = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    # Factories in two modules may have one name, and only a sweep records which it was.
    exact = ":" in (entry.model or "")
    fitting = [
        n for n in networks if (n == entry.model if exact and isinstance(n, str) else name_of(n) == name)
    ]
    if len(fitting) > 1:
        raise InputError(f"several of the given models are called {name}; from Python, give them by row")
    return fitting[0] if fitting else None


def costs_of(models: Mapping[str, GazeModel], device: torch.device) -> dict[str, dict[str, Any]]:
    """Timed in turns, so that a machine's drift reaches all models alike."""
    costs, calls = {}, {}
    for name, model in models.items():
        images = _one_face(model, device)
        costs[name] = {
            "parameters": sum(p.numel() for p in model.parameters()),
            "flops": count_flops(model, images),
        }
        calls[name] = functools.partial(Inference(model, "float32"), *images)
        for _ in range(3):  # kernels are chosen, and a GPU's graph is captured, in the first calls
            calls[name]()
    with torch.cuda.device(device if device.type == "cuda" else -1):
        timings = time_in_turns(calls, device, ROUNDS)
    return {name: cost | {"latency_ms": timings[name].median_ms} for name, cost in costs.items()}


def count_flops(model: GazeModel, images: Sequence[Tensor]) -> int:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    # PyTorch's counter knows neither the CPU's fused attention nor the layers' paths for no gradients.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
        model(*images)
    return counter.get_total_flops()


def _one_face(model: GazeModel, device: torch.device) -> list[Tensor]:
    size, random = model.framing.crop_size, torch.Generator().manual_seed(0)
    shapes = [(1, 3, size, size), *[(1, 1, EYE_SIZE, EYE_SIZE)] * (2 * model.needs_eyes)]
    return [torch.randint(256, shape, generator=random, dtype=torch.uint8).to(device) for shape in shapes]
