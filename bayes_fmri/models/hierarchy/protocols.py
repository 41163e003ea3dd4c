"""What an estimator needs from a fit of the means, whichever prior or method made it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Label
from bayes_fmri.models.hierarchy.covariates import CovariateBasis
from bayes_fmri.models.hierarchy.statistics import CellStatistics

if TYPE_CHECKING:
    import xarray as xr

Dims: TypeAlias = tuple[str, ...]
MeanHook: TypeAlias = Callable[[Any], Any]

THETA: Dims = ("domain", "condition", "feature")


@dataclass(frozen=True)
class Axes:
    """The coordinates of a model. A dimension that is not listed has length one and is dropped."""

    coords: dict[str, Any]

    def dims(self, dims: Dims) -> Dims:
        """Those of ``dims`` that users see."""
        return tuple(name for name in dims if name in self.coords)

    def shape(self, dims: Dims) -> tuple[int, ...]:
        """Their lengths."""
        return tuple(len(self.coords[name]) for name in self.dims(dims))

    def label(self, values: Array, dims: Dims) -> "xr.DataArray":
        """Reshape ``values`` to ``dims`` and name its axes."""
        import xarray as xr

        coords = {name: self.coords[name] for name in self.dims(dims)}
        return xr.DataArray(values.reshape(self.shape(dims)), coords, self.dims(dims))


class Predictive(NamedTuple):
    """A new example of a cell is normal with variance ``noise * spread`` about ``mean``."""

    mean: Array  # (n_domains, n_conditions, n_features)
    spread: Array  # the same shape; infinite where a feature says nothing about a domain
    noise: Array  # (n_features,) zero for a feature to ignore
    slopes: Array  # (n_covariates, n_features) on the standardised covariates


class ContrastMoments(NamedTuple):
    """A contrast's posterior per feature, and its two tails about the threshold."""

    mean: Array
    sd: Array
    above: Array
    below: Array


#: A contrast's posterior as a function of the threshold.
ContrastAbout: TypeAlias = Callable[[float], ContrastMoments]


class GridDraws(NamedTuple):
    """Draws of what the likelihood needs."""

    theta: Array  # (n_draws, n_domains, n_conditions, n_features)
    sigma: Array  # the same, with length one where it is shared
    slopes: Array  # (n_draws, n_covariates, n_features) on the standardised covariates


class Rows(NamedTuple):
    """Examples placed on a fit's grid: ``values = units * (mean + noise_factor * sigma * z)``."""

    values: Array  # (n_examples, n_features)
    domains: Array  # (n_examples,) positions among the fit's domains
    conditions: Array  # (n_examples,)
    covariates: Array  # (n_examples, n_covariates) standardised
    noise_factor: Array  # broadcasts against values: each one's noise SD over sigma
    units: Array  # (n_examples, 1)
    trials: Array  # (n_examples,) row numbers in what the user passed

    @property
    def noise_factors(self) -> Array:
        """``noise_factor`` for every value, and one for a missing value."""
        return np.where(np.isnan(self.values), 1.0, self.noise_factor)

    def take(self, at: Array) -> "Rows":
        """Some of the examples."""
        return Rows(*(part[at] for part in self))


class Posterior(Protocol):
    """The posterior of some features. Draws are arrays, draw first, that reshape to their dims."""

    def marginal_model(self) -> Any:
        """The PyMC model that NUTS samples."""

    def recover(self, draws: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
        """Complete the draws of the marginal model with what it integrates out."""

    def exact_draws(self, n_draws: int, rng: np.random.Generator) -> dict[str, Array]:
        """Independent draws."""

    def pointwise_log_likelihood(self, draws: GridDraws, rows: Rows, n_jobs: int | None) -> Array:
        """Of shape (n_draws, n_examples)."""

    def replicate(self, draws: GridDraws, rows: Rows, rng: np.random.Generator) -> Array:
        """New data like ``rows``."""


class MeansFit(Protocol):
    """Cell means fitted to statistics."""

    @property
    def statistics(self) -> CellStatistics:
        """What was fitted."""

    @property
    def basis(self) -> CovariateBasis:
        """The covariate columns."""

    @property
    def effect_names(self) -> list[str]:
        """The variance components."""

    @property
    def dims(self) -> dict[str, Dims]:
        """The dimensions of each estimate."""

    @property
    def extras(self) -> dict[str, Dims]:
        """Further estimates, which have no draws: such as ``mu_sd`` or ``collapsed``."""

    @property
    def coords(self) -> dict[str, Any]:
        """The labels of any dimensions of its own."""

    def estimate(self, name: str) -> Array:
        """One of the estimates in ``dims`` or ``extras``."""

    def predictive(self, new_domains: list[Label], n_jobs: int | None) -> Predictive:
        """The predictive distribution of the fitted domains, followed by the new ones."""

    def contrast(self, weights: Array, threshold: float, n_jobs: int | None) -> ContrastMoments:
        """The posterior of ``weights`` times the class means and slopes."""

    def posterior(self, features: Array, axes: Axes, n_jobs: int | None) -> Posterior:
        """The posterior of some features, with what all features share held fixed."""
