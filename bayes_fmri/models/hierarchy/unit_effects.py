"""Draws of a hierarchy, split into what a new person would share and what would be their own."""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.hierarchy.protocols import Rows
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.unit_density import UnitDensity, draw_blocks


class EffectDraws:
    """The explicit model's variables, of shape (draw, ..., feature), and where ``rows`` lie.

    ``variables`` names each component's standardised effects among the ``draws``.
    """

    def __init__(
        self, system: System, variables: list[str], draws: dict[str, Array], rows: Rows
    ) -> None:
        self.system, self.rows, design = system, rows, system.design
        n_draws, n_features = len(draws["theta"]), rows.values.shape[1]
        names = ["sigma", "tau", "mu", "beta", "correlation_z", "tau_ratio", *variables]
        sigma, tau, self.mu, self.beta, z, ratios, *self.standard = (
            draws.get(name, np.empty(0)).reshape(n_draws, -1, n_features) for name in names
        )
        self.sigma = sigma[:, 0]
        self.nu = draws["nu"].reshape(n_draws, -1) if "nu" in draws else None
        # What each variance parameter multiplies its component's tau by.
        self.ratios = np.hstack([np.ones(tau.shape), z, ratios])
        # Of shape (draw, feature, component, component): from standardised to actual effects.
        self.roots = design.correlation_roots(np.hstack([tau, z]))
        self.roots = self.roots * (tau.mT / design.scale)[..., None]
        # Of shape (example, component): its level, its coefficient, and what that multiplies.
        self.levels = design.levels[rows.domains * design.n_conditions + rows.conditions]
        self.starts = np.array([own.start for own in design.positions], np.intp)
        self.coefficients = self.levels + self.starts
        self.columns = np.ones(self.levels.shape)
        fixed, self.columns[:, design.sloped] = np.hsplit(rows.covariates, [design.n_covariates])
        self.covariates = fixed / system.basis.scale

    def unit_density(self, at: Array, is_own: Array, correlation: Array, is_bounded: bool) -> Array:
        """Each draw's log density of the examples ``at``, less the components that are own."""
        rows, own = self.rows.take(at), np.unique(self.coefficients[at][:, is_own])
        is_used = self.coefficients[at][:, :, None] == own
        design = (self.columns[at][:, :, None] * is_used).sum(axis=1)
        kind = np.nonzero(is_used.any(axis=0).T)[1]
        level = own - self.starts[kind]
        mixing, size = np.linalg.cholesky(correlation), len(own) * len(correlation)
        (n_draws, n_features), outliers, scores = self.sigma.shape, self._outliers(own, kind), []
        for some in draw_blocks(n_draws, n_features * (1 + len(own)) * (len(design) + size)):
            root = self.roots[some][..., kind[:, None], kind] * (level[:, None] == level)
            root *= self.ratios[some, self.system.pattern.components[own]].mT[..., None]
            blocks = len(root), n_features // len(mixing)
            root = root.reshape(*blocks, len(mixing), len(own), len(own))
            root = np.einsum("dbfkl,fg->dbkflg", root, mixing).reshape(*blocks, size, size)
            density = UnitDensity(rows, design, correlation, self.sigma[some], root)
            mean = self._shared_mean(some, at, is_own)
            nu = None if self.nu is None else self.nu[some]
            scores.append(density.log_density(mean, nu, is_bounded, outliers))
        return np.concatenate(scores)

    def _shared_mean(self, some: slice, at: Array, is_own: Array) -> Array:
        levels, owners = self.levels[at], self.system.pattern.components[self.coefficients[at]]
        total = self.mu[some, self.rows.conditions[at]] + self.covariates[at] @ self.beta[some]
        for i, j in [(i, i) for i in range(len(is_own))] + self.system.design.pairs:
            if not is_own[i]:
                shared = self.roots[some, None, :, i, j] * self.standard[j][some, levels[:, j]]
                total += self.columns[at, i, None] * shared * self.ratios[some, owners[:, i]]
        return np.asarray(total)

    def _outliers(self, own: Array, kind: Array) -> tuple[Array, Array] | None:
        """Each effect's chance of being an outlier, which for a new unit is the others' chance."""
        if not (tails := self.system.tails):
            return None
        others = (np.setdiff1d(np.r_[self.system.design.positions[k]], own) for k in kind)
        return np.array([tails.shares[at].mean() for at in others]), tails.reach[own]
