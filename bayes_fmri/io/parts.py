"""The units in which images are read: a run, or one subject's beta images.

A part holds names, timings and small tables, so it is cheap to send to another machine.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri.io.cleaning import Nuisance, clean, nuisance_basis, with_global_signal
from bayes_fmri.io.events import trial_weights
from bayes_fmri.io.files import FileError, naming
from bayes_fmri.io.images import Image
from bayes_fmri.io.space import Space

_BLOCK_VALUES = 2**17  # A block of features and its residuals stay in the cache.


@dataclass(frozen=True)
class Run:
    """A 4-D image, its events, and which of them become examples."""

    source: Any
    name: str
    tr: float
    times: Array
    events: pd.DataFrame
    chosen: Array
    nuisance: Nuisance

    def read(self, space: Space) -> Array:
        """The (chosen events, features) examples."""
        settings = space.preprocessing
        assert settings is not None
        series = space.read(_open(self.source, self.name, space))
        kept = ~self.nuisance.censored
        series[~kept] = 0
        with naming(self.name):
            regressors = with_global_signal(self.nuisance, series, space.sizes).regressors
            basis = nuisance_basis(regressors, kept, self.tr, settings)
            weights = trial_weights(self.events, self.chosen, self.times, kept, basis, settings)
        weights = weights.astype(np.float32)
        examples = np.empty((len(weights), series.shape[1]), np.float32)
        with np.errstate(invalid="ignore"):
            for block in blocks(series.shape[1], max(256, _BLOCK_VALUES // len(series))):
                examples[:, block] = weights @ clean(series[:, block], basis, kept, settings)
        return _complete(examples, self.name, space)


@dataclass(frozen=True)
class Betas:
    """Images that hold an example per map, with the chosen maps of each."""

    sources: list[Any]
    names: list[str]
    chosen: list[Array]

    def read(self, space: Space) -> Array:
        """The (chosen maps, features) examples."""
        return np.concatenate(
            [
                _complete(space.read(_open(source, name, space))[chosen], name, space)
                for source, name, chosen in zip(self.sources, self.names, self.chosen, strict=True)
            ]
        )


def _open(source: Any, name: str, space: Space) -> Image:
    image = Image(source, name)
    require_grid(image, space, "the mask")
    return image


def require_grid(image: Image, space: Space, reference: str) -> None:
    """Refuse an image that is not on the grid of ``space``."""
    if difference := space.grid.difference(image.grid):
        raise FileError(
            f"{image.name}: it is in another space than {reference}: {difference}. Resample the "
            "images to one grid."
        )


def _complete(examples: Array, name: str, space: Space) -> Array:
    if not (present := np.isfinite(examples).all(axis=0)).all():
        raise FileError(
            f"{name}: {np.sum(~present)} of the {len(present)} features are NaN or infinite, such "
            f"as {space.features[int(np.argmin(present))]}. Use a mask that all images cover; "
            "with no mask and no atlas, one is worked out."
        )
    return examples
