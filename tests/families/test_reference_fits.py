"""Ordered, zero-heavy and censored responses against the fits of R's packages."""

import numpy as np
import pytest

import bayesfound as bf

NAMES = [
    *(f"wine_{link}" for link in ("logit", "probit")),
    *(f"biochemists_{x}" for x in ("zi_poisson", "zi_negbin", "hu_poisson", "hu_negbin")),
    *(f"lung_{family}" for family in ("weibull", "lognormal", "loglogistic", "cox")),
    *("heart_cox", "affairs_tobit", "creditcard_tweedie"),
    *("bcg", "portpirie", "salamanders", "cbpp"),
]


def model_of(reference, name, **options):
    entry, path = reference("families/reference.json", name)
    options |= entry.get("options", {})
    data = path.with_name(entry["data"])
    return entry, bf.Model(entry["formula"], data, family=entry["family"], **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_mode_matches_r(reference, name):
    entry, model = model_of(reference, name, priors="flat")
    fit, (estimates, errors) = model.map(), np.array(list(entry["coef"].values())).T

    ours = fit.summary().loc[list(entry["coef"])]
    np.testing.assert_array_less(abs(ours.estimate - estimates) / errors, 0.25)
    np.testing.assert_allclose(ours.sd, errors, rtol=0.15)
    if "first_row" in entry:
        first = fit.predict()["estimate"].iloc[0]
        np.testing.assert_allclose(first, entry["first_row"], atol=0.01)
    if "mean" in entry:
        np.testing.assert_allclose(fit.predict().estimate[:20], entry["mean"], rtol=0.02)


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_default_priors_sample_cleanly(reference, name):
    entry, model = model_of(reference, name)
    post, estimates = model.sample(seed=0), np.array(list(entry["coef"].values()))[:, 0]

    summary = post.summary()
    assert post.engine == "whitened"
    assert summary.ess_bulk.min() > 400
    ours = summary.loc[list(entry["coef"])]
    assert ((ours.lower < estimates) & (estimates < ours.upper)).all()
