import logging

import arviz as az
import numpy as np
import pymc as pm
import pytest

from bayes_fmri.inference.results import get_group, to_result
from bayes_fmri.inference.samplers import draw_prior, run_nuts
from bayes_fmri.inference.summaries import summarize

OBSERVED = np.array([1.0, -2.0, 4.0])
SHORT = {"draws": 400, "tune": 200, "chains": 2, "random_state": 0}


@pytest.fixture(scope="module")
def conjugate():
    with pm.Model(coords={"feature": [7, 3, 5]}) as model:
        mean = pm.Normal("mean", dims="feature")
        pm.HalfNormal("scale")
        pm.Deterministic("doubled", 2 * mean, dims="feature")
        pm.Normal("y", mean, observed=OBSERVED, dims="feature")
    return model


@pytest.mark.parametrize("sampler", ["nutpie", "numpyro", "pymc"])
def test_each_sampler_finds_a_conjugate_posterior_quietly(conjugate, sampler, capfd, caplog):
    with caplog.at_level(logging.INFO, "pymc"):
        groups = run_nuts(
            conjugate,
            sampler=sampler,
            initvals={"scale": 0.5},
            var_names=["doubled", "scale"],
            target_accept=0.9,
            max_treedepth=8,
            **SHORT,
        )
    assert capfd.readouterr() == ("", "")
    assert not [record for record in caplog.records if record.name.startswith("pymc")]
    posterior = groups["posterior"]
    assert list(posterior.data_vars) == ["doubled", "scale"]
    assert dict(posterior.sizes) == {"chain": 2, "draw": 400, "feature": 3}
    assert posterior["feature"].values.tolist() == [7, 3, 5]
    assert groups["sample_stats"]["diverging"].shape == (2, 400)
    summary = summarize(posterior["doubled"])
    assert (abs(summary["mean"] - OBSERVED) < 4 * summary["mcse_mean"]).all()

    result = to_result(groups, note="kept")
    assert len(az.summary(result)) == 4
    assert get_group(result, "posterior").attrs.items() >= {("sampler", sampler), ("note", "kept")}


def test_an_interrupted_run_is_not_passed_off_as_complete(conjugate):
    def interrupt(trace, draw):
        if draw.draw_idx == 300:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_nuts(conjugate, sampler="pymc", cores=1, callback=interrupt, **SHORT)


def test_prior_draws_are_seeded_and_labelled(conjugate):
    first, second = (draw_prior(conjugate, 50, random_state=1) for _ in range(2))
    assert set(first) == {"prior", "prior_predictive", "observed_data"}
    assert first["prior_predictive"]["y"].dims == ("chain", "draw", "feature")
    np.testing.assert_array_equal(first["prior"]["mean"], second["prior"]["mean"])


def test_a_flat_prior_cannot_be_drawn_from():
    with pm.Model() as model:
        pm.Flat("mu")
    with pytest.raises(ValueError, match=r"mu.*flat"):
        draw_prior(model, 10, 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"draws": 10**13}, MemoryError, r"GB.*fewer features="),
        ({"sampler": "stan"}, ValueError, "nutpie"),
        ({"chains": 0}, ValueError, "chains=0"),
        ({"draws": 10.5}, ValueError, "draws=10.5"),
        ({"target_accept": 95}, ValueError, "target_accept"),
        ({"var_names": ["nope"]}, ValueError, "nope"),
    ],
)
def test_bad_requests_are_refused_before_compiling(conjugate, change, error, message):
    with pytest.raises(error, match=message):
        run_nuts(conjugate, **{"sampler": "nutpie", **SHORT, **change})
