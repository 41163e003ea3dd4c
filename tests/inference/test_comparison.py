import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from scipy import stats

from bayes_fmri import compare_map_mcmc
from bayes_fmri.inference.results import to_result

FEATURES = [f"v{number}" for number in range(200)]
SCALES = xr.DataArray(np.geomspace(1e-3, 1e3, 200), coords={"feature": FEATURES})


class Fitted:
    fit_seconds_ = 0.25

    def __init__(self, **estimates):
        self.estimates = xr.Dataset(estimates)

    def map_estimates(self, posterior):
        return self.estimates


def draws(distribution):
    values = distribution.rvs(size=(4, 500, 200), random_state=0)
    return xr.DataArray(values, dims=["chain", "draw", "feature"]) * SCALES


def test_known_shift_coverage_and_monte_carlo_error():
    posterior = to_result(
        {"posterior": xr.Dataset({"mu": draws(stats.norm), "theta": draws(stats.norm)})},
        sampler="exact",
        sampling_seconds=2.0,
    )
    shift = np.where(np.arange(200) < 50, 3.0, 0.5) * SCALES
    model = Fitted(mu=0 * SCALES, mu_sd=0.5 * SCALES, theta=shift[::-1], unsampled=SCALES)
    model.estimates = model.estimates.isel(feature=slice(None, None, -1))
    result = compare_map_mcmc(model, posterior)

    assert result.table.index.tolist() == ["mu", "theta"]
    mu, theta = result.table.loc["mu"], result.table.loc["theta"]
    assert theta["mean_abs_diff"] == pytest.approx(0.25 * 3 + 0.75 * 0.5, abs=0.01)
    assert (mu["coverage"], theta["coverage"], mu["basis"]) == (1, 0.75, "moments")
    assert mu["sd_ratio"] == pytest.approx(0.5, abs=0.005)
    assert mu["map_interval_mass"] == pytest.approx(2 * stats.norm.cdf(0.98) - 1, abs=0.003)
    assert float(result.details["mu"]["diff"].std()) == pytest.approx(mu["mc_error"], rel=0.2)
    assert "0 divergences; fit took 0.25 s; sampling took 2 s" in repr(result)
    figure = result.plot()
    assert [panel.get_title() for panel in figure.axes[:2]] == ["mu", "theta"]
    plt.close(figure)


def test_quantiles_take_over_where_moments_do_not_exist():
    result = compare_map_mcmc(Fitted(mu=SCALES), xr.Dataset({"mu": draws(stats.cauchy)}))
    row = result.table.loc["mu"]
    assert row["basis"] == "quantiles"
    assert row["mean_abs_diff"] == pytest.approx(1 / stats.cauchy.ppf(stats.norm.cdf(1)), abs=0.01)
    assert row["mc_error"] == pytest.approx(np.pi / 2 / np.sqrt(2000) / 1.837, rel=0.1)


def test_fixed_parameters_are_left_out_of_the_differences():
    posterior = xr.Dataset({"mu": draws(stats.norm)}).isel(feature=[0, 1])
    posterior["mu"][..., 0] = 7.0
    posterior["sigma"] = 0 * posterior["mu"] + 1
    result = compare_map_mcmc(Fitted(mu=0 * SCALES, sigma=SCALES), posterior)
    assert result.table.loc["mu", "max_abs_diff"] < 0.1
    assert np.isnan(result.table.loc["sigma", "max_abs_diff"])
    plt.close(result.plot())


def test_a_posterior_of_another_model_is_refused():
    posterior = xr.Dataset({"mu": draws(stats.norm)})
    with pytest.raises(ValueError, match="another model"):
        compare_map_mcmc(Fitted(mu=SCALES[:10]), posterior)
    with pytest.raises(ValueError, match="Cannot compare anything"):
        compare_map_mcmc(Fitted(tau=SCALES), posterior)
    with pytest.raises(TypeError, match="model first"):
        compare_map_mcmc(posterior, Fitted(mu=SCALES))
