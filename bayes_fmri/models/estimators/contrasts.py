"""Group maps from a fitted hierarchical estimator."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri.data.graph import Graph
from bayes_fmri.models.hierarchy import contrasts
from bayes_fmri.models.hierarchy.design import Design
from bayes_fmri.models.hierarchy.marginal_means import FixedTerms
from bayes_fmri.models.hierarchy.population import Estimand, by_unit
from bayes_fmri.models.hierarchy.prior import FixedPrior
from bayes_fmri.models.hierarchy.protocols import Axes, ContrastAbout, MeansFit
from bayes_fmri.models.hierarchy.quadrature import integrate_contrast, integrate_joint
from bayes_fmri.models.hierarchy.statistics import CellStatistics
from bayes_fmri.models.hierarchy.system import System
from bayes_fmri.models.hierarchy.system_fit import SystemFit
from bayes_fmri.models.hierarchy.terms import choose_components, describe
from bayes_fmri.models.hierarchy.unit_maps import unit_maps

if TYPE_CHECKING:
    import xarray as xr

    from bayes_fmri.models.spatial.fit import SpatialFit


class Contrasts:
    """The part of ``HierarchicalModel`` that speaks of the population."""

    statistics_: CellStatistics
    means_fit_: MeansFit
    method: str
    prior: str | FixedPrior
    spatial: Any
    n_jobs: int | None
    _axes: Callable[..., Axes]
    _estimate: Callable[..., "xr.DataArray"]

    @property
    def formula_(self) -> str:
        """The terms in lme4's notation, with those that the design chose, as contrasts use them."""
        check_is_fitted(self)
        statistics = self._unit_statistics(
            self.prior == "empirical" and self.statistics_.n_weighted > 0
        )
        is_chosen = self.method == "marginal"
        components = (
            choose_components(statistics) if is_chosen else Design.build(statistics).components
        )
        return describe(statistics, components)

    def contrast(
        self,
        contrast: Any = None,
        threshold: float = 0.0,
        *,
        alternative: str = "two-sided",
        fdr: float = 0.05,
        control: str = "fdr",
        alpha: float = 0.05,
        new_sites: bool = False,
        graph: Graph | None = None,
        n_permutations: int = 4999,
        random_state: Seed = None,
    ) -> "xr.Dataset":
        """Summarise the posterior of a population contrast in every feature, without draws.

        Parameters
        ----------
        contrast : str, mapping, array-like or list, optional
            ``"face - house"``, ``"a - 0.5 * b - 0.5 * c"``, a coefficient such as ``"sex[M]"``,
            marginal means such as ``"mean(group=a) - mean(group=b)"``, or weights by name or in
            class order. Leave it out for the mean of a model without classes. A term with several
            columns, ``"condition"`` for all classes, or a list of contrasts is tested as a whole,
            and then without the prior of ``spatial=``.
        threshold : float
            The effect size to exceed, in the units of the data.
        alternative : {"two-sided", "greater", "less"}
            What a discovery claims: that the contrast is larger than the threshold in size, above
            it, or below it.
        fdr : float
            The false discovery rate, under ``control="fdr"``.
        control : {"fdr", "fwe", "tfce"}
            The last two hold the chance of any false discovery at ``alpha`` by flipping or
            permuting whole units: feature by feature, or with threshold-free cluster enhancement.
        alpha : float
        new_sites : bool
            Speak of a new study or site, and not of the people at those in hand.
        graph : Graph, optional
            Which features touch, for ``"tfce"``; by default that of ``spatial=``.
        n_permutations : int
        random_state : int or Generator, optional

        Returns
        -------
        xarray.Dataset
            ``mean``, ``sd``, ``probability`` that the contrast exceeds the threshold, ``q_value``
            (Benjamini-Hochberg on the posterior tail probabilities) and ``discovery``. A test of
            a whole term has ``f`` and ``tail`` in place of the first three. Permutations add ``t``
            and ``p_corrected``.
        """
        import xarray as xr

        check_is_fitted(self)
        fit, name = self.means_fit_, "mean" if contrast is None else str(contrast)
        contrasts.check_settings(threshold, alternative, fdr, control)
        weights = contrasts.contrast_rows(contrast, FixedTerms(fit.statistics, fit.basis))
        is_published = not isinstance(fit, SystemFit)
        if len(weights) > 1 and (threshold or alternative != "two-sided" or is_published):
            raise ValueError(
                f"{name!r} is tested as a whole, which takes no threshold, side or "
                "published method. Name one difference."
            )
        if control != "fdr" and (threshold or new_sites):
            raise ValueError(
                f"control={control!r} tests {name!r} against zero, at the sites in hand."
            )
        if len(weights) == 1:
            posterior = self._posterior(weights, new_sites)
            maps = contrasts.summarize_contrast(posterior, threshold, alternative)
        else:
            ratio, tail = integrate_joint(*self._on_system(weights, new_sites), self.n_jobs)
            maps = {"f": ratio, "tail": tail, "q_value": contrasts.adjust(tail)}
        maps["discovery"] = maps["q_value"] <= fdr
        settings = {"threshold": threshold, "alternative": alternative, "fdr": fdr}
        if control != "fdr":
            from bayes_fmri.inference.permutation import permutation_maps

            estimand = Estimand(by_unit(fit.statistics), fit.basis, weights).narrowed()
            tested = permutation_maps(
                **unit_maps(estimand, self._known_noise, repr(name))._asdict(),
                control=control,
                robust=self.prior == "empirical",
                graph=self.spatial if graph is None and isinstance(self.spatial, Graph) else graph,
                alternative=alternative,
                alpha=alpha,
                term=repr(name),
                n_permutations=n_permutations,
                random_state=random_state,
                n_jobs=self.n_jobs,
            )
            maps |= {"t": tested.t, "p_corrected": tested.p_corrected}
            maps["discovery"] = tested.p_corrected <= alpha
            settings |= {"alpha": alpha, "n_permutations": n_permutations}
        axes = self._axes()
        return xr.Dataset(
            {key: axes.label(values, ("feature",)) for key, values in maps.items()},
            attrs={"contrast": name, "control": control, **settings},
        )

    def _posterior(self, weights: Array, new_sites: bool) -> ContrastAbout:
        fit = self.means_fit_
        if self.spatial is not None:
            return cast("SpatialFit", fit).contrast_about(weights[0], new_sites)
        if not isinstance(fit, SystemFit):
            return partial(fit.contrast, weights[0], n_jobs=self.n_jobs)
        return partial(integrate_contrast, *self._on_system(weights, new_sites), n_jobs=self.n_jobs)

    def _on_system(self, weights: Array, new_sites: bool) -> tuple[System, Array]:
        """The model in which a contrast is judged, and its weights on that model's coefficients."""
        statistics = self._unit_statistics(by_row=self.prior == "empirical")
        estimand = Estimand(statistics, self.means_fit_.basis, weights).narrowed()
        system = self._population_system(estimand)
        return system, estimand.on_coefficients(system, new_sites)

    def _population(self, name: str, needs: str = "") -> "xr.DataArray":
        """``theta``, ``mu``, ``beta`` or an SD of theirs: with ``spatial=``, the adaptive one.

        Otherwise it is NaN where a feature lacks a class or level that it depends on.
        """
        if self.spatial is not None:
            like = self._estimate(name.removesuffix("_sd"), needs)
            values = cast("SpatialFit", self.means_fit_).population(name)
            return like.copy(data=values.reshape(like.shape).copy())
        estimate, fit = self._estimate(name, needs), self.means_fit_
        if fit.statistics.counts.shape[2] == 1:
            return estimate
        n_classes, n_slopes = len(fit.statistics.conditions), len(fit.basis.names)
        known = FixedTerms(fit.statistics, fit.basis).estimable(np.eye(n_classes + n_slopes))
        if name.startswith("beta"):
            return estimate.where(self._axes().label(known[n_classes:], ("covariate", "feature")))
        return estimate.where(self._axes().label(known[:n_classes], ("condition", "feature")))

    def _population_system(self, estimand: Estimand) -> System:
        return estimand.system(self.prior, self._known_noise, self.n_jobs)

    @property
    def _known_noise(self) -> Array | None:
        fit = self.means_fit_
        return fit.system.known_noise if isinstance(fit, SystemFit) else None

    def _unit_statistics(self, by_row: bool) -> CellStatistics:
        return by_unit(self.means_fit_.statistics, by_row)
