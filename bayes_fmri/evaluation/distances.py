"""Cross-validated distances between conditions, for representational similarity analysis."""

from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.linalg import null_space
from sklearn.dummy import DummyClassifier

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri._runtime.progress import track
from bayes_fmri.data.labels import combine
from bayes_fmri.evaluation.neighbourhoods import Neighbourhoods
from bayes_fmri.evaluation.searchlights import as_matrix, subject_names
from bayes_fmri.evaluation.task import read_task
from bayes_fmri.models.lda.covariance import NoiseRoot

# With fewer, some variances are nearly zero by chance, and dividing by them swamps the distances.
_FEWEST_REPEATS = 10


def crossnobis(
    X: Any,
    y: Any,
    *,
    domains: Any = None,
    runs: Any = None,
    mask: Any = None,
    radius: float = 10.0,
    atlas: Any = None,
    effects: str | None = None,
    whiten: bool = True,
) -> xr.DataArray:
    """Each person's squared Mahalanobis distances between conditions, per feature of a region.

    A difference in one run is multiplied by that in the others, so noise adds nothing and
    conditions that do not differ lie about zero.

    Parameters
    ----------
    X, y, domains, runs, mask, radius, atlas, effects
        As in ``searchlight``. Each person needs two runs or more. A feature that a person lacks
        in any row is left out for that person.
    whiten : bool
        Divide by the noise covariance, shrunk towards its diagonal by features / (features +
        degrees of freedom). Noise is what varies within a condition of a run or, with fewer than
        ten such repeats in all, between the other runs. False gives squared Euclidean distances.

    Returns
    -------
    xarray.DataArray with dims (subject, region or feature, pair)
        Pairs run along the upper triangle, as ``rsatoolbox.rdm.RDMs`` takes them, and are named by
        the coords ``first`` and ``second``. NaN where no two runs hold both conditions.

    Examples
    --------
    >>> X, y = np.tile(np.eye(3), (2, 1)), ["a", "b", "c"] * 2
    >>> crossnobis(X, y, runs=[1, 1, 1, 2, 2, 2], atlas=[1, 1, 0], whiten=False).values
    array([[[1. , 0.5, 0.5]]])
    """
    X, values = as_matrix(X)
    where = Neighbourhoods.read(X, mask, radius, atlas)
    task = read_task(DummyClassifier(), X, y, domains, runs, effects)
    design, people = task.design, subject_names(task.design)
    assert task.classes is not None
    first, second = np.triu_indices(len(task.classes), 1)
    shape = len(people), len(where), len(first)
    require_memory(8 * np.prod(shape, dtype=float), "The distances", "Pass an atlas.")
    found = np.full(shape, np.nan)
    for person, name in enumerate(track(people.tolist(), "People")):
        rows = np.flatnonzero(design.subjects == person)
        own_runs, classes = combine(design.runs[rows]), task.target.values[rows]
        if not own_runs.any():
            raise ValueError(f"Subject {name!r} has one run, and distances need two. See runs=.")
        person_runs = _Runs.of(values[rows], own_runs, classes, len(task.classes), whiten)
        for part in blocks(len(where), 64):
            members = where.members(part)
            for place, features in enumerate(np.split(members.indices, members.indptr[1:-1])):
                found[person, part.start + place] = person_runs.distances(features)[first, second]
    labels = {"first": ("pair", task.classes[first]), "second": ("pair", task.classes[second])}
    dims = "subject", str(where.names.name), "pair"
    coords = {"subject": people, dims[1]: where.names, **labels}
    return xr.DataArray(found, coords, dims, "crossnobis", {"conditions": task.classes.tolist()})


class _Runs(NamedTuple):
    """What the distances need of one person's rows."""

    means: Array  # (2, runs, conditions, features) of a run, and of all the others
    counted: Array  # (runs, conditions, conditions) whether both of those hold both conditions
    usable: Array  # (features,)
    residuals: Array | None  # (rows, features), if they are to whiten
    freedom: int
    contrasts: list[Array]  # (freedom, rows) for each run, if each has its own noise

    @classmethod
    def of(
        cls, values: Array, runs: Array, classes: Array, n_classes: int, whiten: bool
    ) -> "_Runs":
        values = values - values.mean(axis=0, dtype=np.float64)
        in_run, is_class = runs == np.c_[: runs.max() + 1], classes == np.c_[:n_classes]
        sides = np.array([side[:, None] & is_class for side in (in_run, ~in_run)])
        sizes = sides.sum(axis=-1, keepdims=True)
        means, is_whole = sides / sizes.clip(1) @ values, sizes.all(axis=0)

        cells = combine(runs, classes)
        has_repeats = len(cells) - cells.max() - 1 >= _FEWEST_REPEATS
        cells = cells if has_repeats else runs
        contrasts = [] if has_repeats or not whiten else _between_other_runs(in_run, is_class)
        in_cell = cells == np.c_[: cells.max() + 1]
        residuals = values - (in_cell @ values / in_cell.sum(axis=1)[:, None])[cells]
        noises = (own @ residuals for own in contrasts) if contrasts else [residuals]
        lengths = np.min([np.linalg.norm(noise, axis=0) for noise in noises], axis=0)
        usable = lengths > 1e-9 * np.abs(values).max(axis=0) if whiten else ~np.isnan(lengths)
        counted, freedom = is_whole & is_whole.mT, len(cells) - len(in_cell)
        return cls(means, counted, usable, residuals if whiten else None, freedom, contrasts)

    def distances(self, features: Array) -> Array:
        """Between all conditions, averaged over the runs; NaN where there is nothing to average."""
        features = features[self.usable[features]]
        if not len(features):
            return np.full(self.counted.shape[1:], np.nan)
        test, train = self.means[..., features]
        if self.residuals is not None:
            noise = self.residuals[:, features]
            if self.contrasts:
                each = zip(test, self.contrasts, strict=True)
                test = np.array([_whitened(means, own @ noise, len(own)) for means, own in each])
            else:
                test = _whitened(test, noise, self.freedom)
        products = test @ train.mT / len(features)
        squares = products.diagonal(axis1=1, axis2=2)
        by_run = squares[:, None] + squares[..., None] - products - products.mT
        with np.errstate(invalid="ignore"):
            return np.asarray(by_run.sum(axis=0, where=self.counted) / self.counted.sum(axis=0))


def _between_other_runs(in_run: Array, is_class: Array) -> list[Array]:
    """For each run, the others' contrasts that hold no run or condition; none if they are few.

    They are independent of both sides of that run's product, so null distances stay about zero.
    """
    eye, found = np.eye(in_run.shape[1]), []
    for own in in_run:
        found.append(null_space(np.vstack([in_run, is_class, eye[own]])).T)
    return found if min(map(len, found)) >= _FEWEST_REPEATS else []


def _whitened(means: Array, residuals: Array, freedom: int) -> Array:
    """``means`` times the inverse of the shrunk covariance of ``residuals``."""
    lengths = np.linalg.norm(residuals, axis=0)
    scale, shrinkage = np.sqrt(freedom) / lengths, len(lengths) / (len(lengths) + freedom)
    covariance = NoiseRoot(residuals / lengths).to_covariance(scale, shrinkage, len(residuals))
    return np.asarray(covariance.solve(means * scale) * scale)
