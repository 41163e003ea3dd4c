import warnings

import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter
from sklearn.exceptions import ConvergenceWarning

from bayes_fmri.inference import diagnose
from bayes_fmri.inference.results import to_result, warn_unless_converged
from bayes_fmri.inference.summaries import summarize


def chains(size, correlation=0.0, draws=1000, n_chains=4):
    noise = np.random.default_rng(0).standard_normal((n_chains, draws + 100, size))
    values = lfilter([1], [1, -correlation], noise, axis=1)[:, 100:]
    return xr.Dataset({"x": (("chain", "draw", "feature"), values)})


@pytest.mark.parametrize(("correlation", "draws"), [(0, 500), (0.9, 301), (-0.5, 100), (0.99, 40)])
def test_summaries_match_arviz_and_numpy(correlation, draws):
    posterior = chains(6, correlation, draws)
    posterior["x"][0, :, 1] += 2
    posterior["x"][0, :, 2] *= 3
    posterior["x"][..., 3] = posterior["x"][..., 3].round()
    summary = summarize(posterior["x"] + 1e7, prob=0.9)  # A far origin must cost no precision.
    result = to_result({"posterior": posterior})
    np.testing.assert_allclose(summary["r_hat"], az.rhat(result)["x"], rtol=1e-3)
    np.testing.assert_allclose(summary["ess_bulk"], az.ess(result)["x"], rtol=0.02)
    np.testing.assert_allclose(summary["mcse_mean"], az.mcse(result)["x"], rtol=0.02)
    if draws % 2 == 0:
        values = posterior["x"].values.reshape(-1, 6)
        np.testing.assert_allclose(summary["sd"], values.std(axis=0, ddof=1), rtol=1e-6)
        np.testing.assert_allclose(summary["upper"] - 1e7, np.quantile(values, 0.95, 0), atol=1e-7)


def test_the_worst_of_many_mixed_parameters_raises_no_alarm():
    posterior = chains(3000, correlation=0.6)
    posterior["x"][..., 0] = 1.0
    posterior["x"][..., 1] = np.nan
    assert diagnose(posterior).loc["x", "max_r_hat"] > 1.01
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn_unless_converged({"posterior": posterior})


@pytest.mark.parametrize(
    "spoil",
    [lambda x: x + 1, lambda x: 3 * x, lambda x: 0 * x, lambda x: np.nan * x, np.sort],
    ids=["shifted", "wider", "stuck", "not finite", "drifting"],
)
def test_one_bad_chain_of_one_parameter_among_many_is_reported(spoil):
    posterior = chains(500)
    posterior["x"][2, :, 77] = spoil(posterior["x"].values[2, :, 77])
    with pytest.warns(ConvergenceWarning, match="R-hat of x"):
        warn_unless_converged({"posterior": posterior})


def test_slow_short_and_divergent_chains_are_reported():
    with pytest.warns(ConvergenceWarning, match="effective sample size of x"):
        warn_unless_converged({"posterior": chains(50, correlation=0.9)})
    with pytest.warns(ConvergenceWarning, match="too few"):
        warn_unless_converged({"posterior": chains(5, draws=3)})
    stats = xr.Dataset({"diverging": (("chain", "draw"), np.eye(4, 1000, dtype=bool))})
    with pytest.warns(ConvergenceWarning, match="4 transitions diverged"):
        warn_unless_converged({"posterior": chains(5), "sample_stats": stats})
