"""Every step of the usual workflow runs on every hierarchical model."""

import arviz as az
import numpy as np
import pytensor
import pytest
from sklearn.metrics import log_loss

from bayes_fmri import Graph, compare_map_mcmc
from bayes_fmri.models import DomainMixture, HierarchicalGNB, HierarchicalLDA
from benchmarks.spatial import Brain
from models.mixture_planted_data import plant

GRAPH = Graph.from_mask(Brain.ball(3).image)
MODELS = {
    "hierarchy": (HierarchicalGNB(), {}),
    "t": (HierarchicalGNB(), {"likelihood": "student_t", "tune": 20}),
    "lda": (HierarchicalLDA(), {}),
    "mixture": (DomainMixture(), {}),
    "spatial": (HierarchicalGNB(spatial=GRAPH), {"sampler": "exact"}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", MODELS)
def test_from_the_prior_check_to_the_comparison(name):
    data, (model, options) = plant((3, 3), len(GRAPH), 3, pattern=1.0), MODELS[name]
    examples = 500 + 20 * data.X, data.y, data.subject
    groups = dict.fromkeys(["prior_predictive", "posterior_predictive", "log_prior"], True)
    options = options | groups | {"features": [0, 1], "draws": 60, "chains": 2, "random_state": 0}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        result = model.fit(*examples).sample(*examples, **options)
    spread = examples[0][:, :2].std()
    assert 0.7 < float(result.posterior_predictive["observed"].std()) / spread < 1.5
    assert 0.5 < np.median(abs(result.prior_predictive["observed"] - 500)) / spread < 10
    assert "Held at their fitted values" in str(compare_map_mcmc(model, result))
    plain = (
        HierarchicalGNB()
        .fit(*examples)
        .sample(*examples, features=[0, 1], draws=50, random_state=0)
    )
    assert len(az.compare({name: result, "plain": plain})) == 2
    options |= {"log_likelihood": "subject"} | dict.fromkeys(groups, False)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        by_person = model.sample(*examples, **options).log_likelihood["observed"]
    by_trial = result.log_likelihood["observed"].sum("trial").mean()
    assert 0 < by_trial - by_person.sum("subject").mean() < 30  # People's own effects fit them.
    if hasattr(az, "psense_summary") and name != "spatial":  # That takes NUTS: see tests/spatial.
        table = az.psense_summary(result, var_names=["mu"])
        assert np.isfinite(table[["prior", "likelihood"]].to_numpy()).all()


@pytest.mark.filterwarnings("ignore:The chains may not")
def test_draws_under_a_student_t_leave_a_decoder_as_sure_as_it_should_be():
    rng, y, subject = np.random.default_rng(0), np.arange(1200) % 2, np.arange(1200) // 2 % 6
    X = 0.6 * y[:, None] + rng.normal(size=(1200, 4)) * np.where(rng.random((1200, 4)) < 0.1, 6, 1)
    examples, model = (X[:600], y[:600], subject[:600]), HierarchicalGNB()
    options = {"likelihood": "student_t", "draws": 50, "tune": 50, "chains": 1, "random_state": 0}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        result = model.fit(*examples).sample(*examples, log_likelihood=False, **options)
    fast, drawn = (model.predict_proba(X[600:], subject[600:], p) for p in (None, result))
    assert log_loss(y[600:], drawn) < log_loss(y[600:], fast) + 0.01
    result.posterior.attrs["likelihood"] = "bounded"
    with pytest.raises(ValueError, match="bounded likelihood"):
        model.predict_proba(X, subject, result)
