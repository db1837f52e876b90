"""Checkpoints on the Hugging Face Hub."""

import os
from pathlib import Path

from gazeops.errors import InputError

WHERE_TO_GET = (
    "Train one with `gazeops train`, or use hf://py-feat/l2cs/l2cs_gaze360_resnet50.safetensors "
    "(trained on Gaze360, whose terms bar commercial use)."
)


def locate(path: str | os.PathLike[str]) -> Path:
    """The local copy of `hf://OWNER/REPO[@REVISION]/FILE`, downloaded once. Other paths stay as they are."""
    parts = Path(path).parts  # a Path has already folded the two slashes into one
    if parts[:1] != ("hf:",):
        return Path(path)
    address = "hf://" + "/".join(parts[1:])
    if len(parts) < 4:
        raise InputError(f"{address} names no file; write hf://OWNER/REPO/FILE")
    from huggingface_hub import hf_hub_download

    repository, _, revision = "/".join(parts[1:3]).partition("@")
    try:
        return Path(hf_hub_download(repository, "/".join(parts[3:]), revision=revision or None))
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise InputError(f"could not get {address}: {error}") from error
