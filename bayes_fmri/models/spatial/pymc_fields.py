"""The spatial model's parts as PyMC variables. Call these inside a ``pm.Model``.

A field's quadratic form needs only differences along the edges, and its
normalising constant, which depends on kappa, is a sum over the fit's quadrature rule.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.polynomial.chebyshev import chebfit

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.parcels import Parcels
from bayes_fmri.models.spatial.basis import EigenBasis, edge_list, parcel_vectors
from bayes_fmri.models.spatial.chebyshev import nodes
from bayes_fmri.models.spatial.solver import FieldPosterior
from bayes_fmri.models.spatial.spectra import ORDER, ROUGH_BLUR, SAMPLED, SMOOTH_BLUR


class Fields:
    """Builds the variables of one fitted model. The coordinate ``term`` must exist.

    The noise's spectrum, the orders and the blurs stay at their learnt values.
    """

    def __init__(self, posterior: FieldPosterior) -> None:
        self.posterior, self.spectra = posterior, posterior.spectra
        prior = posterior.prior
        self.logs = [
            pm.Normal(name, prior.mean[:, column], prior.sd[:, column], dims="term")
            for column, name in enumerate(SAMPLED)
        ]
        self.kappa = self.spectra.least_kappa + pt.exp(self.logs[3])
        self.points = np.maximum(self.spectra.eigenvalues, 0)
        self.colour = self.spectra.noise.colour(self.points)
        self.counts = self.spectra.shares * len(posterior.scale)

    def add_marginal_likelihood(self) -> None:
        """The evidence for the strengths, with every map integrated out."""
        evidence, spectra = self.posterior.evidence, self.spectra
        blurs = self.colour[:, None] ** spectra.strengths[:, [SMOOTH_BLUR, ROUGH_BLUR]].T[:, None]
        smooth = blurs[0] * (self.kappa + self.points[:, None]) ** -spectra.strengths[:, ORDER]
        terms = pt.exp(self.logs[2]) * (spectra.eigenvalues[:, None] < 0)
        for log_variance, profile in zip(self.logs, (smooth, blurs[1]), strict=False):
            terms += pt.exp(log_variance) * profile / pt.dot(spectra.shares, profile)
        variances = terms @ evidence.leverage.T + spectra.noise(spectra.eigenvalues)[:, None]
        determinant = np.outer(evidence.counts, evidence.sizes) * pt.log(variances)
        pm.Potential("evidence", -pt.sum(determinant + evidence.power / variances) / 2)

    def add_effects(self, names: list[str]) -> Any:
        """Every term's maps, stacked (n_effects, n_features), in the data's units."""
        posterior, maps = self.posterior, []
        for term, label in enumerate(names):
            name = re.sub(r"\W", "_", label)
            order, *blurs = self.spectra.strengths[term, ORDER:].astype(int)
            shape = (int(np.sum(posterior.strata.term_of == term)), len(posterior.scale))
            level = pm.Normal(f"{name}_level", shape=shape[0])
            total = pt.exp(self.logs[2][term] / 2) * level[:, None] * posterior.basis.level
            for kind, power, blur, log_variance in zip(
                ("smooth", "rough"), (order, 0), blurs, self.logs, strict=False
            ):
                # Sampled at a standard size, so that its variance makes no funnel.
                field = self._field(f"{name}_{kind}", self.kappa[term], power, bool(blur), shape)
                profile = self._profile(self.kappa[term], power, blur, self.points, self.colour)
                mean_variance = pt.dot(self.spectra.shares, profile)
                total += field * pt.sqrt(pt.exp(log_variance[term]) / mean_variance)
            maps.append(total)
        return pt.concatenate(maps) * posterior.scale

    def add_observations(self, mean: Any, sd: Array, values: Array, root: Array | None) -> None:
        """Trials with spatially correlated noise; the first three have shape (trial, feature).

        Part of a graph needs ``root``, its noise's Cholesky factor: on its own edges alone, the
        noise would be too large wherever a neighbour was cut away.
        """
        noise, basis = self.spectra.noise, self.posterior.basis
        constant = np.log(2 * np.pi * sd**2).sum(axis=1)
        if root is None:
            constant += self.counts @ np.log(noise(self.spectra.eigenvalues))
        else:
            constant += 2 * np.log(root.diagonal()).sum()

        def logp(value: Any, mean: Any) -> Any:
            residual = (value - mean) / sd
            if root is None:
                square = self._coloured_product(residual, residual) / noise.peak
                square += (1 / noise.level - 1 / noise.peak) * pt.dot(residual, basis.level) ** 2
            else:
                square = pt.sum(pt.dot(residual, np.linalg.inv(root).T) ** 2, axis=-1)
            return -(square + constant) / 2

        def random(mean: Array, rng: Any = None, size: Any = None) -> Array:
            white = rng.standard_normal(values.shape)
            if root is not None:
                return np.asarray(mean + sd * (white @ root.T))
            return np.asarray(mean + sd * basis.filter(white, lambda at: noise(at)[:, None] ** 0.5))

        model = pm.modelcontext(None)
        has_every_feature = len(model.coords["feature"]) == values.shape[1]
        pm.CustomDist(
            "observed",
            mean,
            logp=logp,
            random=random,
            signature="(v)->(v)",
            observed=values,
            dims=("trial", "feature" if has_every_feature else "varying_feature"),
        )

    def _field(self, name: str, kappa: Any, order: int, blur: bool, shape: tuple[int, int]) -> Any:
        """Maps whose precision goes as ``(kappa + L) ** order``, over the colour if blurred."""
        if not order and not blur:
            return pm.Normal(name, shape=shape)
        noise = self.spectra.noise

        def logp(value: Any, kappa: Any, _: Any) -> Any:
            kappa, sides = kappa.ravel()[0], [value]
            for _ in range((order + 1) // 2):
                shifted = kappa * sides[-1] + self._laplacian(sides[-1])
                sides.append(shifted / (kappa + noise.bound / 2))
            left, right = sides[order // 2], sides[-1]
            square = self._coloured_product(left, right) if blur else pt.sum(left * right, axis=-1)
            profile = self._profile(kappa, order, blur, self.points, self.colour)
            return -(square + pt.dot(self.counts, pt.log(2 * np.pi * profile))) / 2

        def random(kappa: Array, _: Array, rng: Any = None, size: Any = None) -> Array:
            def root(at: Array) -> Array:
                profile = self._profile(
                    kappa.flat[0], order, blur, np.maximum(at, 0), noise.colour(at)
                )
                return np.asarray(np.sqrt(profile)[:, None])

            return self.posterior.basis.filter(rng.standard_normal(shape), root)

        return pm.CustomDist(
            name,
            kappa,
            pt.zeros(shape[1]),
            logp=logp,
            random=random,
            support_point=lambda *_: pt.zeros(shape),
            signature="(),(v)->(v)",
            shape=shape,
        )

    def _profile(self, kappa: Any, order: int, blur: bool, points: Array, colour: Array) -> Any:
        middle = self.spectra.noise.bound / 2
        return colour**blur * ((kappa + middle) / (kappa + points)) ** order

    def _coloured_product(self, left: Any, right: Any) -> Any:
        """``left' colour(L)^-1 right`` for each row."""
        noise, basis = self.spectra.noise, self.posterior.basis
        if isinstance(basis, EigenBasis):
            # The colour is fixed, and on a small graph one matrix compiles far faster than its
            # eight passes over the edges.
            precision = (basis.vectors / self.colour) @ basis.vectors.T
            return pt.sum(left * pt.dot(right, precision), axis=-1)
        points = nodes(len(noise.coefficients), noise.bound)
        series = chebfit(2 * points / noise.bound - 1, 1 / noise.colour(points), len(points) - 1)
        ahead, further = series[-1] * right, 0.0
        for degree in range(len(series) - 2, -1, -1):  # Clenshaw's recurrence.
            shifted = (self._laplacian(ahead) * (2 / noise.bound) - ahead) * (2 if degree else 1)
            ahead, further = series[degree] * right + shifted - further, ahead
        return pt.sum(left * ahead, axis=-1)

    @property
    def _laplacian(self) -> Callable[[Any], Any]:
        """Multiplication of each row by the Laplacian."""
        structure, scale = self.posterior.structure, self.posterior.scale
        if isinstance(structure, Parcels):
            codes, weights = structure.codes, parcel_vectors(structure, scale).sum(axis=0)

            def by_parcels(maps: Any) -> Any:
                sums = pt.zeros((structure.n_parcels, maps.shape[0]))[codes].inc((maps * weights).T)
                return maps - sums[codes].T * weights

            return by_parcels
        ends, ends_weights = edge_list(structure, scale)
        (first, second), (out, back) = ends, ends_weights[..., None]

        def by_edges(maps: Any) -> Any:
            flow = out * maps.T[first] + back * maps.T[second]
            return pt.zeros_like(maps.T)[first].inc(out * flow)[second].inc(back * flow).T

        return by_edges
