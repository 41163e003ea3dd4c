"""Estimators in NetCDF files: versioned, written atomically, and free of pickle."""

import json
import math
from importlib.metadata import version
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.estimator import Estimator
from bayes_fmri.io.encoding import Decoder, Encoder
from bayes_fmri.io.files import FileError, PathLike, decoding
from bayes_fmri.io.results import atomically

FORMAT_VERSION = 1

_FORMAT = "bayes_fmri"
_DESCRIPTION = "description.json"


def save(estimator: Estimator, path: PathLike) -> None:
    """Write an estimator's parameters and fitted state to a NetCDF-4 file.

    A file already at ``path`` is replaced only once the new one is complete.

    Parameters
    ----------
    estimator : an estimator or transformer of this package
    path : path
    """
    if not isinstance(estimator, Estimator):
        raise TypeError(
            f"save takes an estimator of bayes_fmri, not a {type(estimator).__name__}. Save the "
            "steps of a Pipeline one by one."
        )
    encoder = Encoder()
    description = json.dumps(encoder.encode(estimator, type(estimator).__name__))
    arrays = encoder.arrays | {_DESCRIPTION: np.frombuffer(description.encode(), np.uint8)}
    with atomically(path) as scratch, h5netcdf.File(scratch, "w") as file:
        file.attrs["format"] = _FORMAT
        file.attrs["format_version"] = FORMAT_VERSION
        file.attrs["bayes_fmri_version"] = version("bayes-fmri")
        file.attrs["estimator"] = type(estimator).__name__
        for name, array in arrays.items():
            # xarray wants distinct dimensions within a variable, also for a square one.
            dimensions = tuple(f"axis{axis}_of_{n}" for axis, n in enumerate(array.shape))
            for dimension, length in zip(dimensions, array.shape, strict=True):
                if dimension not in file.dimensions:
                    file.dimensions[dimension] = length
            file.create_variable(
                name, dimensions, data=array, chunks=_chunks(array), fletcher32=True
            )


def _chunks(array: Array) -> tuple[int, ...]:
    """Stretches of at most 8 MB that are contiguous in memory."""
    room = 2**23 // array.itemsize
    lengths = []
    for length in reversed(array.shape):
        pieces = math.ceil(length / room)
        lengths.append(math.ceil(length / pieces))
        room = max(1, room // length)
    return tuple(reversed(lengths))


def load(path: PathLike) -> Any:
    """Open an estimator that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path : path

    Returns
    -------
    estimator
        It predicts, and continues with ``partial_fit``, exactly as the saved one.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the saved file, such as model.nc.")
    size = path.stat().st_size
    with decoding(path, "a saved bayes_fmri model"), h5py.File(path, "r") as file:
        if _text(file.attrs.get("format")) != _FORMAT:
            raise FileError(f"{path}: this NetCDF file is not a saved bayes_fmri model.")
        if (found := np.ravel(file.attrs["format_version"])[0]) > FORMAT_VERSION:
            raise FileError(
                f"{path}: it was saved by a newer version of bayes_fmri "
                f"({_text(file.attrs.get('bayes_fmri_version'))}, format {found}); this one reads "
                f"formats up to {FORMAT_VERSION}. Upgrade bayes_fmri."
            )

        def fetch(name: str) -> Array:
            variable = file[name]
            if variable.nbytes > size:  # Nothing is compressed, so no array outgrows the file.
                raise ValueError(f"{name} claims shape {variable.shape}, more than the file holds")
            return np.asarray(variable[...])

        estimator = Decoder(fetch).decode(json.loads(fetch(_DESCRIPTION).tobytes()))
        if not isinstance(estimator, Estimator):
            raise ValueError("it holds no estimator")
    return estimator


def _text(attribute: Any) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else str(attribute)
