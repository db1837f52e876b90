"""Variables from MATLAB files."""

from pathlib import Path

import numpy as np

from gazeops.errors import InputError


def read_variables(file: Path, *names: str) -> dict[str, np.ndarray]:
    from scipy.io import loadmat

    try:
        with file.open("rb") as stream:
            variables = loadmat(stream, variable_names=names)
    except Exception as error:  # a damaged file fails in scipy with many types
        raise InputError(f"cannot read {file} as a MATLAB file: {error}") from None
    for name in names:
        if name not in variables:
            raise InputError(f"{file} has no variable {name}")
    return {name: variables[name] for name in names}
