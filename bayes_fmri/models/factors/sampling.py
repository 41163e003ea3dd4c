"""The estimators' PyMC model and its sampling."""

from typing import Any

import xarray as xr
from sklearn.utils.validation import check_is_fitted

from bayes_fmri._runtime.arrays import Seed
from bayes_fmri.models.factors.base import SUMMARY_VOXELS, SparseFactorModel
from bayes_fmri.models.factors.summary import summarise
from bayes_fmri.models.factors.targets import labelled_values


class SampledFactorModel(SparseFactorModel):
    """Adds MCMC to the fast path."""

    def to_pymc(
        self,
        X: Any = None,
        y: Any = None,
        domains: Any = None,
        stimuli: Any = None,
        *,
        features: Any = None,
    ) -> Any:
        """Return the same model in PyMC, with the factor values integrated out.

        The loadings, the noise and the target's weights are free, and start at the fast path.
        The number of factors, their switches, the offsets and the priors stay as fitted.

        Parameters
        ----------
        X, y, domains, stimuli : optional
            The training data. A model with more than 600 voxels in all needs them, and so does
            one that ``partial_fit`` has changed.
        features : array-like, slice or a mapping of those, optional
            The voxels to keep, by name, number or mask.

        Returns
        -------
        pymc.Model
        """
        from bayes_fmri.models.factors.pymc_model import build_model

        check_is_fitted(self)
        layout = self._layout(features)
        if X is not None:
            examples, positions = self._read(X, y, domains, stimuli, known_only=True)
            labelled_values(examples.tables)
            summary = summarise(self.model_, examples.tables, positions, layout.voxels)
        elif self.summary_ is not None:
            summary = self.summary_.on(layout.voxels)
        else:
            raise ValueError(
                f"A model with over {SUMMARY_VOXELS} voxels, or one that partial_fit has changed, "
                "keeps too little for MCMC. Pass the training data again, as in sample(X, y), and "
                "choose a few hundred voxels with features=."
            )
        return build_model(layout, summary)

    def sample(
        self,
        X: Any = None,
        y: Any = None,
        domains: Any = None,
        stimuli: Any = None,
        *,
        features: Any = None,
        sampler: str = "numpyro",
        draws: int = 1000,
        tune: int = 500,
        chains: int = 4,
        random_state: Seed = None,
        **sampler_options: Any,
    ) -> Any:
        """Sample ``to_pymc`` by NUTS, and align the draws' order and signs with the fast path.

        Parameters
        ----------
        X, y, domains, stimuli, features : optional
            See ``to_pymc``.
        sampler : {"numpyro", "nutpie", "pymc"}
        draws, tune, chains : int
        random_state : int or Generator, optional
        **sampler_options
            Such as ``target_accept`` and ``progress``.

        Returns
        -------
        DataTree, or InferenceData with PyMC 5
            Draws of ``loadings``, ``inclusion`` (factor, feature), ``sigma`` (feature) and
            ``weights`` (group, target, factor).
        """
        from bayes_fmri.inference.results import to_result, warn_unless_converged
        from bayes_fmri.inference.samplers import run_nuts
        from bayes_fmri.models.factors.pymc_model import REPORTED, starting_values

        model = self.to_pymc(X, y, domains, stimuli, features=features)
        groups = run_nuts(
            model,
            sampler=sampler,
            draws=draws,
            tune=tune,
            chains=chains,
            random_state=random_state,
            initvals=starting_values(model),
            var_names=REPORTED,
            **sampler_options,
        )
        groups["posterior"] = self._layout(features).align(groups["posterior"])
        warn_unless_converged(groups, ["loadings", "sigma", "weights"])
        return to_result(groups)

    def map_estimates(self, posterior: xr.Dataset) -> xr.Dataset:
        """Return the fast path's values under the posterior's names, for ``compare_map_mcmc``."""
        return self._layout().estimates()
