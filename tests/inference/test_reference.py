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


MGCV = ["mcycle", "nottem", "airquality", "pima", "insurance", "quakes", "cbpp", "chickweight"]


@pytest.mark.parametrize("name", MGCV)
def test_mgcv(reference, name):
    answer, path = reference("mgcv/reference.json", name)
    fit = flat(answer["formula"], path, family=answer["family"], trials=answer.get("trials"))
    predicted, estimates = fit.predict(kind="link"), fit.summary().estimate

    assert (abs(predicted.estimate - answer["eta"]) / answer["eta_se"]).max() < 0.01
    # mgcv's standard errors for gamma use another estimate of the dispersion than its fit does.
    ratio = np.sqrt(answer["scale_reml"] / answer["scale"]) if "scale_reml" in answer else 1
    np.testing.assert_allclose(predicted.sd / ratio, answer["eta_se"], rtol=2e-3)
    assert fit.edf.sum() == pytest.approx(answer["edf"], abs=0.01)
    expected = list(answer["edf_terms"].values())
    np.testing.assert_allclose(fit.edf[-len(expected) :], expected, atol=0.01)
    for group, sd in answer["re_sd"].items():
        assert estimates[f"tau[1|{group}]"] == pytest.approx(sd, rel=1e-3)
    if "theta" in answer:
        assert estimates["theta"] == pytest.approx(answer["theta"], rel=1e-3)
    if "scale_reml" in answer:
        assert estimates["shape"] == pytest.approx(1 / answer["scale_reml"], rel=1e-3)
    for term in fit._model.predictors[0].design.terms:
        if term.label in answer["knots"]:
            np.testing.assert_allclose(term.knots, *answer["knots"][term.label].values())


def test_lme4(reference):
    answer, path = reference("mgcv/lme4.json", "sleepstudy")
    fit = flat(answer["formula"], path)
    summary = fit.summary()

    assert fit.coef.to_dict() == pytest.approx(answer["fixed"], rel=1e-8)
    assert summary.sd[:2].to_dict() == pytest.approx(answer["fixed_se"], rel=1e-4)
    expected = [answer["sigma"], *answer["re_sd"].values(), answer["re_corr"]]
    np.testing.assert_allclose(summary.estimate[2:], expected, rtol=1e-4, atol=1e-4)
    assert list(summary.index[3:]) == [
        "tau[1|Subject]",
        "tau[Days|Subject]",
        "cor[1, Days|Subject]",
    ]
    np.testing.assert_allclose(fit.predict().estimate, answer["fitted"], rtol=1e-5)


def test_a_formula_for_sigma_follows_the_noise_of_a_crash(reference):
    _, path = reference("mgcv/reference.json", "mcycle")
    model = bf.Model(["accel ~ s(times)", "sigma ~ s(times)"], path)

    for fit in (model.map(), model.sample(seed=0)):
        band = fit.predict({"times": [8, 32]}, kind="observation")
        before, after = band.upper - band.lower
        assert before < 15
        assert 90 < after < 200
