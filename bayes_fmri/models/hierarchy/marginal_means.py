"""What a contrast can name beyond the coefficients: marginal means, and whole terms."""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.covariates import CovariateBasis, spanning
from bayes_fmri.models.hierarchy.formula import (
    CovariateKey,
    column_name,
    is_factor,
    parts_of,
    term_of,
)
from bayes_fmri.models.hierarchy.statistics import CellStatistics

_MEAN = re.compile(r"mean\(((?:[^()]|\([^()]*\))*=[^()]*)\)")
_RIDGE, _MOST_UNSEEN = 1e-12, 1e-6


@dataclass(frozen=True)
class FixedTerms:
    """Gives names their weights on the class means and on the slopes of ``basis``."""

    statistics: CellStatistics
    basis: CovariateBasis

    @cached_property
    def averages(self) -> dict[CovariateKey, float]:
        """The mean of every column over the examples."""
        if (moments := self.statistics.covariates) is None:
            return {}
        count, means, _ = moments.of_fullest(self.statistics.counts)
        return dict(zip(moments.keys, (count @ means / count.sum()).tolist(), strict=True))

    @cached_property
    def columns(self) -> list[CovariateKey]:
        """Those that have a slope."""
        return self.basis.keys(self.statistics.covariates) if self.statistics.covariates else []

    @cached_property
    def levels(self) -> dict[str, list[Any]]:
        """Of each factor."""
        found: dict[str, list[Any]] = {}
        for name, level in self.averages:
            if isinstance(name, str) and is_factor((name, level)):
                found.setdefault(name, []).append(level)
        return found

    def estimable(self, weights: Array) -> Array:
        """Whether a feature's own examples determine each row of ``weights``, which are on the
        class means and the standardised slopes; of shape (n_rows, 1 or n_features).

        Missing values may leave a feature without a class, or without a level of a factor.
        """
        counts, moments = self.statistics.counts, self.statistics.covariates
        matrix = self.basis.matrix
        on_classes, on_slopes = np.hsplit(weights, [counts.shape[1]])
        has_classes = ~((on_classes != 0) @ ~counts.any(axis=0))
        if moments is None:
            return np.asarray(has_classes)
        # Each cell counts once, or a very precise one would pass for the only one.
        present = (counts > 0)[:, :, None]
        means = matrix.T @ moments.means - self.basis.offset[:, None]
        means = means.reshape(*counts.shape[:2], *means.shape[1:])
        centres = (present * means).sum(axis=0) / np.maximum(present.sum(axis=0), 1)
        gaps, per_count = present * (means - centres), 1 / np.where(counts > 0, counts, np.inf)
        within = np.einsum(
            "cpqf,cf->fpq", moments.scatter, per_count.reshape(len(moments.scatter), -1)
        )
        scatter = np.einsum("dcaf,dcbf->fab", gaps, gaps) + matrix.T @ within @ matrix
        # This is the projection on the directions in which the columns do not vary.
        unseen = np.linalg.inv(scatter / (_RIDGE * len(moments.means)) + np.eye(matrix.shape[1]))
        needed = on_slopes - on_classes @ centres.transpose(2, 0, 1)
        return np.asarray(has_classes & (np.vecdot(needed @ unseen, needed).T < _MOST_UNSEEN))

    def aliases(self, text: str) -> dict[str, Array]:
        """The intercept, reference levels, products in any order, and the means in ``text``."""
        intercept = self._at(dict.fromkeys(self.columns, 0.0))
        found = {"Intercept": intercept}
        formula, moments = self.statistics.formula, self.statistics.covariates
        full: list[CovariateKey] = []
        if formula and moments and not formula.has_intercept:
            full = spanning(moments.keys, moments.coded(formula.fixed, False))
        references = [(name, levels[0]) for name, levels in self.levels.items()]
        for key in {*self.columns, *references, *full}:
            weights = self._slope(key) + intercept * (key in full)
            for parts in permutations(parts_of(key)):
                found[":".join(map(column_name, parts))] = weights
        for match in _MEAN.finditer(text):
            pairs = (pair.partition("=") for pair in match[1].split(","))
            found[match[0]] = self.mean({a.strip(): b.strip(" '\"") for a, _, b in pairs})
        return found

    def mean(self, at: dict[str, Any]) -> Array:
        """The mean at some factors' levels: other factors' levels count equally, and numbers are
        at their averages."""
        chosen = {}
        for name, level in at.items():
            known = {str(one).removeprefix("#"): one for one in self.levels.get(name, [])}
            if (own := known.get(str(level).removeprefix("#"))) is None:
                raise ValueError(
                    f"The contrast's mean({name}={level}) cannot be estimated. The model's factors "
                    f"and their levels are {self.levels}."
                )
            chosen[name] = own

        def value(name: str, level: Any) -> float:
            if name in chosen:
                return float(level == chosen[name])
            return 1 / len(self.levels[name]) if name in self.levels else self.averages[name, level]

        return self._at({k: np.prod([value(*part) for part in parts_of(k)]) for k in self.columns})

    def whole(self, text: str) -> Array | None:
        """The rows that are all zero if a term has no effect; None if ``text`` is no such term."""
        names, n_conditions = (
            [name.strip() for name in text.split(":")],
            len(self.statistics.conditions),
        )
        own = [key for key in self.columns if sorted(term_of(key)) == sorted(names)]
        if names == ["condition"] and n_conditions > 1 and not own:
            return np.diff(np.eye(n_conditions, n_conditions + len(self.columns)), axis=0)
        if not own:
            known = [
                key for key in self.averages if text in (column_name(key), ":".join(term_of(key)))
            ]
            if known and (len(known) > 1 or known[0][1] is None or text in self.levels):
                raise ValueError(
                    f"The contrast {text!r} cannot be estimated: it is no fixed term, has not "
                    "varied, or is determined by the other terms."
                )
            return None
        if not is_factor(own[0]):
            return np.array([self._slope(key) for key in own])
        rows = []
        for levels in product(*(self.levels[name][1:] for name in names)):
            steps = [
                [(level, 1), (self.levels[name][0], -1)]
                for name, level in zip(names, levels, strict=True)
            ]
            corners = [tuple(zip(*corner, strict=True)) for corner in product(*steps)]
            rows.append(
                sum(
                    np.prod(signs) * self.mean(dict(zip(names, at, strict=True)))
                    for at, signs in corners
                )
            )
        return np.array(rows)

    def _slope(self, key: CovariateKey) -> Array:
        classes = np.zeros(len(self.statistics.conditions))
        return np.concatenate([classes, [key == other for other in self.columns]])

    def _at(self, values: dict[CovariateKey, Any]) -> Array:
        n_conditions = len(self.statistics.conditions)
        slopes = [values[key] - self.averages[key] for key in self.columns]
        return np.concatenate([np.full(n_conditions, 1 / n_conditions), slopes])
