"""Model files: safetensors weights, with JSON metadata that rebuilds the network and its preprocessing."""

import dataclasses
import hashlib
import json
import os
import warnings
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from gazeops.errors import InputError
from gazeops.models.base import GazeModel
from gazeops.models.create import create_model
from gazeops.models.files import write_atomically
from gazeops.models.framing import Framing
from gazeops.models.hub import WHERE_TO_GET, locate
from gazeops.models.l2cs_files import convert_l2cs
from gazeops.models.options import InputOptions, OwnOptions, options_of
from gazeops.models.own import HOW_TO_GIVE, Network, is_network

FORMAT_VERSION = 2
MODEL_FILE = "model.safetensors"
METADATA_KEY = "gazeops"
NOT_WHOLE = "does not hold a whole model"


def save_model(model: GazeModel, path: str | os.PathLike[str]) -> None:
    """Write the model atomically, in the form that `load_model` opens."""
    description = {
        "model": model.name,
        "options": model.options.model_dump(),
        "framing": dataclasses.asdict(model.framing),
        "origin": model.origin,
    }
    write_checked(Path(path), description, model.state_dict())


class Stored(NamedTuple):
    """A checkpoint as it was read, before any network is built."""

    file: Path
    name: str
    options: InputOptions
    framing: Framing
    origin: dict[str, Any]
    weights: dict[str, Tensor]

    def build(self, network: Network | None = None) -> GazeModel:
        """The model, on the CPU. `network` is the user's code, for a checkpoint of their own model."""
        is_own = isinstance(self.options, OwnOptions)
        if is_own and not is_network(network):
            raise InputError(f"{self.file} holds the weights of {self.name}, but never code; {HOW_TO_GIVE}")
        if not is_own and network not in (None, self.name):
            raise InputError(f"{self.file} holds {self.name}, which needs no `model`; leave that out")
        try:
            with torch.random.fork_rng(devices=[]):
                model = create_model(
                    self.name if network is None else network, False, **self.options.model_dump()
                )
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            problem = "holds another network than the `model` given" if is_own else NOT_WHOLE
            raise InputError(f"{self.file} {problem}: {str(error)[:400]}") from error
        model.name, model.framing, model.origin = self.name, self.framing, dict(self.origin)
        model.watch_weights()
        return model.eval()


def load_model(
    path: str | os.PathLike[str], device: str | torch.device = "cpu", model: Network | None = None
) -> GazeModel:
    """Open a model file, a run's folder or an L2CS-Net checkpoint, in eval mode. No code in the file runs.

    A checkpoint of your own network needs `model`: the module, its factory or "package.module:factory".
    The weights go into a copy, which is the result's `network`.
    """
    return read_model(path).build(model).to(device)


def read_model(path: str | os.PathLike[str]) -> Stored:
    file = locate(path)
    file = file / MODEL_FILE if file.is_dir() else file
    description, weights = _read(file)
    try:
        options = options_of(description["model"]).of(description["options"])
        framing, origin = Framing.of(description["framing"]), dict(description.get("origin", {}))
    except (InputError, KeyError, TypeError) as error:
        raise InputError(f"{file} {NOT_WHOLE}: {str(error)[:400]}") from error
    # Format 1 does not say whether training had boxes, but only the public sets give these two traits.
    is_public = framing.camera_normalised or framing.eye_aspect != 1
    if description.get("format_version") == 1 and "data_digest" in origin and not is_public:
        framing = dataclasses.replace(framing, cut="unknown")
    return Stored(file, description["model"], options, framing, origin, weights)


def write_checked(path: Path, description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write one of our safetensors files atomically, with its version and a checksum."""
    dense = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    # safetensors refuses tensors that share memory, as a user's tied weights do.
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in dense.values())
    dense = {key: x.clone() if users[x.untyped_storage().data_ptr()] > 1 else x for key, x in dense.items()}
    described = json.loads(
        json.dumps({"format_version": FORMAT_VERSION, **description})
    )  # as it will be read
    described["sha256"] = _checksum(described, dense)
    write_atomically(path, safetensors.torch.save(dense, {METADATA_KEY: json.dumps(described)}))


def read_tensors(path: Path) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
    """A safetensors file's description, if it is one of ours, and its tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA_KEY)
            tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        description = None if text is None else json.loads(text)
        if description is not None:
            _check_version(path, description)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if description is None or (description["format_version"] == 1 and "sha256" not in description):
        _refuse_blank_norms(path, tensors)
    elif description.pop("sha256", None) != _checksum(description, tensors):
        raise InputError(f"{path} is damaged: its content does not match its checksum")
    return description, tensors


def _checksum(description: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _check_version(path: Path, description: Mapping[str, Any]) -> None:
    if description["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {description['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade gazeops"
        )


def _refuse_blank_norms(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """For files with no checksum. An unfinished copy is filled with zeros, and no real norm is all zeros."""
    for key, tensor in tensors.items():
        if (
            key.endswith(".running_var")
            and not tensor.any()
            and not tensors.get(key[:-11] + "weight", tensor).any()
        ):
            raise InputError(f"{path} is damaged: {key} is all zeros, as in a copy that did not finish")


def _check_archive(path: Path) -> None:
    """`torch.save` writes a zip file with checksums, which `torch.load` does not compare."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            # Saving can be told to leave them out, and then they are all alike.
            if len({entry.CRC for entry in archive.infolist()}) > 2 and (bad := archive.testzip()):
                raise zipfile.BadZipFile(f"{bad} does not match its checksum")


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        folds = sorted(path.parent.glob(f"fold-*/{path.name}"))
        hint = f"; each fold has its own, such as {folds[0].parent}" if folds else f". {WHERE_TO_GET}"
        raise InputError(f"there is no checkpoint at {path}{hint}")
    if path.suffix.lower() in (".onnx", ".pt2"):
        raise InputError(f"{path} is an exported file; only predict and eval take one, and only as .onnx")
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":  # safetensors: an 8-byte length, then JSON
            description, tensors = read_tensors(path)
            return convert_l2cs(path, tensors) if description is None else (description, tensors)
        file.seek(0)
        try:
            _check_archive(path)
            with warnings.catch_warnings(action="ignore"):
                content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # unpickling foreign bytes can raise almost anything
            raise InputError(
                f"{path} is damaged, not a checkpoint, or holds more than tensors (its code is never run)"
            ) from error
    description, tensors = convert_l2cs(path, content)
    _refuse_blank_norms(path, tensors)
    return description, tensors
