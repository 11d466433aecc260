"""Certified least squares, posteriordb's posteriors, and mgcv's fits."""

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import flat

import bayesfound as bf

NIST = ["Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley"]
NIST += [f"Wampler{i}" for i in range(1, 6)]
POSTERIORS = ["arK", "kidiq_interaction", "kilpisjarvi", "logearn_interaction", "logmesquite"]
POSTERIORS += ["nes1972", "sblrc"]


@pytest.mark.parametrize("name", NIST)
def test_nist_digits(reference, name):
    certified, path = reference("nist/certified.json", name)
    summary = flat(certified["formula"], path).summary()
    tolerance = 10.0 ** -min(11, certified["lre"]["r_lm"] - 1)

    np.testing.assert_allclose(summary["estimate"][:-1], certified["coef"], rtol=tolerance)
    if certified["sigma"]:
        np.testing.assert_allclose(summary["sd"][:-1], certified["sd"], rtol=tolerance)
    sigma = summary.loc["sigma", "estimate"]
    assert sigma == pytest.approx(
        certified["sigma"], rel=tolerance, abs=1e-8 * (not certified["sigma"])
    )


def as_prior(entry):
    options = {key: float(value) for key, value in entry.items() if key != "dist"}
    kinds = {"normal": dist.Normal, "halfnormal": dist.HalfNormal, "halfcauchy": dist.HalfCauchy}
    return "flat" if entry["dist"] == "flat" else kinds[entry["dist"]](**options)


@pytest.mark.parametrize("name", POSTERIORS)
def test_posteriordb(reference, name):
    answer, path = reference("posteriordb/reference.json", name)
    priors = {key: as_prior(entry) for key, entry in answer["coef_priors"].items()}
    priors["sigma"] = as_prior(answer["sigma_prior"])

    posterior = bf.Model(answer["formula"], path, priors=priors).sample(5000, seed=0)

    assert posterior.engine == "collapsed"
    summary = posterior.summary(prob=0.9)
    assert list(summary.index) == list(answer["parameters"])
    for parameter, expected in answer["parameters"].items():
        row = summary.loc[parameter]
        error = expected["sd"] * np.sqrt(1 / row.ess_bulk + 1 / answer["n_draws"])
        assert row.estimate == pytest.approx(expected["mean"], abs=4 * error)
        assert row.sd == pytest.approx(expected["sd"], abs=3 * error)
        assert row.lower == pytest.approx(expected["q05"], abs=9 * error)
        assert row.upper == pytest.approx(expected["q95"], abs=9 * error)


@pytest.mark.parametrize("name", ["mcycle", "nottem"])
def test_mgcv(reference, name):
    answer, path = reference("mgcv/reference.json", name)
    fit = flat(answer["formula"], path)
    predicted = fit.predict()

    assert (abs(predicted.estimate - answer["eta"]) / answer["eta_se"]).max() < 1e-3
    np.testing.assert_allclose(predicted.sd, answer["eta_se"], rtol=1e-4)
    assert fit.edf.sum() == pytest.approx(answer["edf"], abs=1e-3)
    assert fit.edf.drop("Intercept").to_dict() == pytest.approx(answer["edf_terms"], abs=1e-3)
    for term in fit.spec.design.terms:
        np.testing.assert_allclose(term.knots, *answer["knots"][term.label].values())


def test_mgcv_curves_by_factor_with_pooled_levels(reference):
    answer, path = reference("mgcv/reference.json", "chickweight")
    formula = "weight ~ diet + s(time, by=diet, k=6) + ridge(C(chick), standardize=False)"
    fit = flat(formula, path)

    assert (abs(fit.predict().estimate - answer["eta"]) / answer["eta_se"]).max() < 0.01
    assert fit.edf.sum() == pytest.approx(answer["edf"], abs=0.01)
