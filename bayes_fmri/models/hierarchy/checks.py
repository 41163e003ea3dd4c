"""Model checks from draws: each trial's log likelihood, and replicated data."""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import REORDER, blocks, kernel, map_threads
from bayes_fmri.models.hierarchy.protocols import GridDraws, Rows


class IndependentChecks:
    """The checks of a posterior whose noise is independent across features."""

    def pointwise_log_likelihood(self, draws: GridDraws, rows: Rows, n_jobs: int | None) -> Array:
        """Of shape (n_draws, n_examples): a trial's features count as one observation.

        Missing values and constant features add nothing.
        """
        scale = rows.units * rows.noise_factor + np.zeros(rows.values.shape)
        values = np.ascontiguousarray(rows.values / rows.units, float)
        precision = np.where(np.isnan(values), 0.0, (rows.units / scale) ** 2)
        placed = rows._replace(values=np.nan_to_num(values), noise_factor=precision)
        used = (precision > 0) & (draws.sigma[0] > 0).any(axis=(0, 1))
        constant = np.log(np.sqrt(2 * np.pi) * scale, where=used, out=np.zeros(scale.shape)).sum(
            axis=1
        )
        parts = map_threads(
            lambda block: _log_likelihood(
                GridDraws(*(part[block].copy() for part in draws)), placed
            ),
            blocks(len(draws.theta), 100),
            n_jobs,
        )
        return np.asarray(np.concatenate(parts) - constant)

    def replicate(self, draws: GridDraws, rows: Rows, rng: np.random.Generator) -> Array:
        """New data like ``rows``, of shape (n_draws, n_examples, n_features)."""
        sigma = np.broadcast_to(draws.sigma, draws.theta.shape)
        cells = rows.domains, rows.conditions
        copies = rng.standard_normal((len(sigma), *rows.values.shape))
        for copy, theta, noise, slopes in zip(
            copies, draws.theta, sigma, draws.slopes, strict=True
        ):
            copy *= noise[cells] * rows.noise_factor
            copy += theta[cells] + rows.covariates @ slopes
            copy *= rows.units
        return copies


@kernel(fastmath=REORDER)
def _log_likelihood(draws: GridDraws, rows: Rows) -> Array:
    """Without constants. Here ``rows.noise_factor`` is a relative precision, zero if missing."""
    values, weights, sigma = rows.values, rows.noise_factor, draws.sigma
    out, gap = np.empty((len(sigma), len(values))), np.empty(values.shape[1])
    for draw in range(len(sigma)):
        log_sigma = np.log(sigma[draw])
        for row in range(len(values)):
            domain, condition = rows.domains[row], rows.conditions[row]
            d, c = min(domain, sigma.shape[1] - 1), min(condition, sigma.shape[2] - 1)
            for f in range(len(gap)):
                gap[f] = values[row, f] - draws.theta[draw, domain, condition, f]
            for p in range(draws.slopes.shape[1]):
                for f in range(len(gap)):
                    gap[f] -= rows.covariates[row, p] * draws.slopes[draw, p, f]
            total = 0.0
            for f in range(len(gap)):
                own = sigma[draw, d, c, f]
                term = 0.5 * weights[row, f] * (gap[f] / own) ** 2 + log_sigma[d, c, f]
                total += term if weights[row, f] > 0 and own > 0 else 0.0
            out[draw, row] = -total
    return out
