"""From people's accuracies to the population: its mean, and how many people have the effect.

People are the units, so whatever the trials of a run or a person share is in the spread between
them. But when A's rows train B's decoder and B's train A's, a chance likeness of the two counts
twice, while their spread shows it once. The variance of such a mean is taken to be doubled, which
is its limit for a linear score under the null hypothesis. The same holds for a person's runs.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.data.graph import Graph
from bayes_fmri.data.labels import combine, is_nested
from bayes_fmri.evaluation.balanced import HeldOut
from bayes_fmri.evaluation.cross_validation import CrossValidation
from bayes_fmri.evaluation.searchlights import Searchlight
from bayes_fmri.evaluation.workflows import MODEL
from bayes_fmri.inference.clusters import Neighbours, corrected_p
from bayes_fmri.inference.permutation import permutation_maps
from bayes_fmri.inference.skew import hall_shift

_SHARED = np.sqrt(2)  # The factor on the SD of units that train each other's decoders.
_ALPHA, _MASS = 0.05, 0.95


def group_accuracy(
    result: Searchlight | CrossValidation,
    *,
    control: str | None = "fwe",
    n_permutations: int = 4999,
    random_state: Seed = 0,
    n_jobs: int | None = None,
) -> Any:
    """Infer the population's balanced accuracy, and the share of people who can be decoded.

    With one person, the units are the folds, and the population is that person's runs. Families
    or stimuli that carry the class are sampled too, and the less certain answer is given.

    Parameters
    ----------
    result : Searchlight, or CrossValidation of a classifier
    control : {"fwe", "tfce", None}
        For a searchlight, the family-wise test that accuracy is above chance.
    n_permutations, random_state, n_jobs
        As in ``permutation_maps``.

    Returns
    -------
    xarray.Dataset for a searchlight, Series for a cross-validation
        The posterior ``mean`` of the population's accuracy, its ``sd``, its 95% interval from
        ``low`` to ``high``, and the ``probability`` that it is above chance. The most probable
        ``prevalence``, with ``prevalence_low`` and ``prevalence_high``, from the ``n_significant``
        of ``n_testable`` people; NaN if nobody has enough runs or classes for a test of their own.
        With ``control``, also ``p_corrected`` and ``discovery`` (at 0.05).

    Examples
    --------
    >>> from bayes_fmri import cross_validate
    >>> from sklearn.naive_bayes import GaussianNB
    >>> subject, run, y, _ = np.indices((3, 2, 2, 4)).reshape(4, -1)
    >>> X = np.random.default_rng(0).normal(size=(48, 5)) + 5 * y[:, None]
    >>> group = group_accuracy(cross_validate(GaussianNB(), X, y, domains=subject, runs=run))
    >>> float(group["mean"]), bool(group["probability"] > 0.95)
    (1.0, True)
    """
    held_out, predicted, separately = _predictions(result)
    design, chance = result.study_design, held_out.chance
    people = combine(design.subjects[held_out.rows])
    ways = {"people": people} if people.any() else {"folds": combine(held_out.folds)}
    if not people.any() and not ways["folds"].any():
        raise ValueError("One fold of one person shows no spread to infer from.")
    for one in design.units:
        if not is_nested(one.codes, design.subjects):
            ways[one.name] = combine(one.codes[held_out.rows])
    samples = [
        _Sample.of(held_out, predicted, name, units, separately) for name, units in ways.items()
    ]
    maps = _mean_posterior(samples, chance)
    maps |= _prevalence(held_out, predicted, people, ~np.isnan(samples[0].gains))
    if isinstance(result, CrossValidation):
        return pd.Series({name: values[0] for name, values in maps.items()} | {"chance": chance})

    where = result.neighbourhoods
    if control == "tfce" and where.regions is not None:
        raise ValueError("control='tfce' needs spheres; for the regions of an atlas use 'fwe'.")
    if control is not None:
        options = {"n_permutations": n_permutations, "random_state": random_state, "n_jobs": n_jobs}
        p = np.max([sample.p_corrected(control, where.graph, options) for sample in samples], 0)
        maps |= {"p_corrected": p, "discovery": p <= _ALPHA}
    return xr.Dataset(
        {name: xr.DataArray(values, [where.names]) for name, values in maps.items()},
        attrs={"chance": chance, "units": " and ".join(ways), "control": str(control)},
    )


class _Sample(NamedTuple):
    """Units that were drawn from a population: people, and perhaps their families or stimuli."""

    name: str
    gains: Array  # (n_units, n_maps) accuracies less chance
    n_rows: float  # in the average unit
    inflation: float

    @classmethod
    def of(
        cls, held_out: HeldOut, predicted: Array, name: str, units: Array, separately: bool
    ) -> "_Sample":
        gains = held_out.accuracy(predicted, units)
        gains -= held_out.chance
        # Units that share a stratum must count by their rows, or a constant guess would not cancel.
        if not is_nested(held_out.strata, units):
            sizes = np.bincount(units, held_out.weights[held_out.strata] > 0)
            gains *= (sizes / sizes[sizes > 0].mean())[:, None]
        gains[np.abs(gains) < 1e-12] = 0
        inflation = 1.0 if separately and name == "people" else _SHARED
        return cls(name, gains, len(units) / len(gains), inflation)

    @np.errstate(invalid="ignore", divide="ignore")
    def posterior(self, chance: float) -> Array:
        """Student's, of the mean gain: its centre, scale, freedom and 95% reach; (4, n_maps)."""
        present = ~np.isnan(self.gains)
        n = present.sum(axis=0)
        mean = np.sum(self.gains, axis=0, where=present) / n
        rate = (n * self.n_rows * (chance + mean).clip(0, 1) + 1) / (n * self.n_rows + 2)
        # One imagined unit of binomial noise keeps people who happen to agree short of certainty.
        squares = np.sum((self.gains - mean) ** 2, axis=0, where=present)
        freedom = np.where(n > 1, n - 1, np.nan)
        sd = self.inflation * np.sqrt((squares + rate * (1 - rate) / self.n_rows) / freedom / n)
        quantiles = special.stdtrit(np.arange(len(self.gains)), (1 + _MASS) / 2)
        return np.array([mean, sd, freedom, sd * quantiles[(n - 1).clip(0)]])

    def p_corrected(self, control: str, graph: Graph | None, options: dict[str, Any]) -> Array:
        term = f"accuracy over {self.name}"
        test = permutation_maps(
            self.gains, control=control, graph=graph, alternative="greater", term=term, **options
        )
        score = _unskewed(test.t, self.gains) / self.inflation
        if control == "tfce" and graph is not None:
            score = Neighbours.from_adjacency(graph.adjacency).tfce(score)
        return np.where(np.isnan(test.t), np.nan, corrected_p(score, test.maxima))


def _unskewed(t: Array, accuracies: Array) -> Array:
    """Hall's (1992) cubic, for the skew of the features that look null, if it is to the left.

    Cross-validated accuracy has a long tail below chance, which gives t one above it that sign
    flips lack. An effect has a skew of its own, so strong features are left out, and a skew to the
    right earns nothing.
    """
    n = np.count_nonzero(~np.isnan(accuracies), axis=0).clip(3)
    gaps = np.nan_to_num(accuracies - np.nansum(accuracies, axis=0) / n)
    squares, cubes = np.einsum("uf,uf->f", gaps, gaps), np.einsum("uf,uf,uf->f", gaps, gaps, gaps)
    skews = (cubes / squares.clip(1e-12) ** 1.5 * n * np.sqrt(n - 1) / (n - 2))[np.abs(t) < 2]
    k = min(skews.sum() / max(len(skews), 1), 0) / np.sqrt(n)
    return np.asarray(t + np.minimum(hall_shift(t, k), 0))


def _predictions(result: Any) -> tuple[HeldOut, Array, bool]:
    if isinstance(result, Searchlight):
        return result.held_out, result.predicted, result.separately
    if not isinstance(result, CrossValidation) or "accuracy" not in result.table:
        raise TypeError("Pass what searchlight, or cross_validate of a classifier, returns.")
    table = result.predictions[result.predictions["method"] == MODEL]
    return HeldOut.from_table(table), table["predicted"].cat.codes.to_numpy()[:, None], False


def _mean_posterior(samples: list[_Sample], chance: float) -> dict[str, Array]:
    """The mean over the first kind of unit, with the widest interval that any kind gives it."""
    found = np.array([sample.posterior(chance) for sample in samples])
    _, sd, freedom, reach = np.choose(found[:, 3].argmax(axis=0), found)
    mean = chance + found[0, 0]
    return {
        "mean": mean,
        "sd": sd,
        "low": (mean - reach).clip(0, 1),
        "high": (mean + reach).clip(0, 1),
        "probability": special.stdtr(freedom, found[0, 0] / sd),
    }


def _prevalence(
    held_out: HeldOut, predicted: Array, people: Array, has_data: Array
) -> dict[str, Array]:
    """Ince et al.'s (2021) posterior under a flat prior, from a test within each person."""
    testable = significant = np.zeros((1, predicted.shape[1]), bool)
    if people.any() and is_nested(held_out.strata, people):
        threshold = -_SHARED * special.ndtri(_ALPHA)
        perfect = held_out.z_scores(held_out.truth[:, None], people)
        testable = (perfect > threshold) & has_data[: len(perfect)]
        significant = testable & (held_out.z_scores(predicted, people) > threshold)
    counts = np.array([significant.sum(axis=0), testable.sum(axis=0)])
    (k, n), places = np.unique(counts, axis=1, return_inverse=True)
    grid = np.linspace(0, 1, 1001)[:, None]
    rate = _ALPHA + (1 - _ALPHA) * grid
    density = special.softmax(special.xlogy(k, rate) + special.xlog1py(n - k, -rate), axis=0)
    ordered = -np.sort(-density, axis=0)
    level = ordered[(ordered.cumsum(axis=0) < _MASS).sum(axis=0), np.arange(len(k))]
    inside = density >= level
    points = density.argmax(axis=0), inside.argmax(axis=0), -1 - inside[::-1].argmax(axis=0)
    names = "prevalence", "prevalence_low", "prevalence_high"
    return {
        name: np.where(n > 0, grid[point, 0], np.nan)[places.ravel()]
        for name, point in zip(names, points, strict=True)
    } | {"n_significant": counts[0], "n_testable": counts[1]}
