"""Mahalanobis distances of examples with missing values, each under a covariance of its own."""

from typing import Any, NamedTuple

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.memory import require_memory


class Whitening(NamedTuple):
    """Each example's covariance: a shared matrix less ``outer(own, own)``, over ``stretch``."""

    stretch: Array  # (n_examples, n_features) multiplies the residuals; zero if missing
    whiteners: Array  # (n_patterns, n_features, n_features) one for each pattern of gaps
    places: Array  # (n_examples,) each one's pattern
    own: Array  # (n_examples, n_features) the inverse gains its outer product, once whitened
    log_det: Array  # (n_examples,)

    @classmethod
    def of(cls, shared: Array, stretch: Array, own: Array | float = 0.0) -> "Whitening":
        """Factorise ``shared`` once for each pattern of gaps."""
        present = stretch > 0
        patterns, places = np.unique(present, axis=0, return_inverse=True)
        require_memory(
            8 * shared.size * (3 * len(patterns) + len(places) * (len(patterns) > 1)),
            f"The likelihood of {len(shared):,} correlated features",
            "Choose fewer with features=, or pass log_likelihood=False.",
        )
        pairs = patterns[:, :, None] & patterns[:, None]
        roots = np.linalg.cholesky(np.where(pairs, shared, np.eye(len(shared))))
        whiteners, white = np.linalg.inv(roots), own * present
        for place, whitener in enumerate(whiteners):
            white[places == place] = white[places == place] @ whitener.T
        left = 1 - (white**2).sum(axis=1)  # Sherman and Morrison's formula.
        log_det = 2 * np.log(np.diagonal(roots, axis1=1, axis2=2)).sum(axis=1)[places]
        log_det += np.log(left) - 2 * np.log(np.where(present, stretch, 1.0)).sum(axis=1)
        return cls(stretch, whiteners, places, white / left[:, None] ** 0.5, log_det)

    def distances(self, residuals: Any) -> Any:
        """Squared distances of residuals (..., example, feature): an array or a tensor."""
        residuals = residuals * self.stretch
        if len(self.whiteners) == 1:
            white = residuals @ self.whiteners[0].T
        else:
            white = (residuals[..., None, :] @ self.whiteners[self.places].mT)[..., 0, :]
        return (white**2).sum(axis=-1) + (white * self.own).sum(axis=-1) ** 2
