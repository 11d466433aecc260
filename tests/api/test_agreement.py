"""`map_vs_mcmc`."""

import numpy as np
import pandas as pd
import pytest

import bayesfound as bf


def test_least_squares_agrees_with_its_exact_posterior(mixed):
    model = bf.Model("y ~ x + a", mixed, priors={"*": "flat", "sigma": "jeffreys"})

    found = bf.map_vs_mcmc(model.map(), model.sample(seed=0))

    assert found.enough
    assert found.verdict.startswith("The MAP is enough")
    np.testing.assert_allclose(found.parameters["shift"].iloc[:3], 0, atol=0.06)
    np.testing.assert_allclose(found.parameters["width_ratio"].iloc[:3], 1, atol=0.06)


def test_few_groups_need_the_posterior():
    rng, g = np.random.default_rng(0), np.arange(40) % 4
    model = bf.Model("y ~ (1|g)", {"g": g, "y": rng.normal(size=4)[g] + rng.normal(size=40)})
    mode, post = model.map(), model.sample(seed=0)
    first, second = mode.summary(), post.summary()

    found = bf.map_vs_mcmc(mode, post)

    assert not found.enough
    assert "too narrow" in found.verdict
    assert found.verdict in repr(found).replace("\n", " ")
    shift = (first["estimate"] - second["estimate"]) / second["sd"]
    ratio = (first["upper"] - first["lower"]) / (second["upper"] - second["lower"])
    np.testing.assert_allclose(found.parameters[["shift", "width_ratio"]].T, [shift, ratio])
    assert found.plot().axes


def test_a_skewed_posterior_leaves_its_mode_behind():
    table = {"x": [-3, -2, -1, 1, 2, 3], "y": [0, 0, 0, 1, 1, 1]}
    model = bf.Model("y ~ x", table, family="bernoulli")

    found = bf.map_vs_mcmc(model.map(), model.sample(seed=0))

    assert found.parameters.loc["x", "shift"] < -0.3
    assert not found.enough


def test_scores_come_from_held_out_rows_if_given(mixed):
    model, new = bf.Model("y ~ x + s(z)", mixed.head(80)), mixed.tail(40)
    fits = {"MAP": model.map(), "MCMC": model.sample(seed=0)}

    held_out, left_out = (bf.map_vs_mcmc(*fits.values(), data).scores for data in (new, None))

    for name, fit in fits.items():
        errors = new["y"] - fit.predict(new)["estimate"]
        assert held_out.loc[name, "elpd"] == pytest.approx(fit.log_density(new).sum())
        assert held_out.loc[name, "rmse"] == pytest.approx(np.sqrt((errors**2).mean()))
        assert left_out.loc[name, "elpd"] == pytest.approx(fit.loo().elpd)


def test_untrustworthy_draws_decide_nothing(mixed):
    model = bf.Model("y ~ x", mixed)
    with pytest.warns(bf.BayesfoundWarning, match="cannot be trusted"):
        post = model.sample(30, seed=0)

    assert "undecided" in bf.map_vs_mcmc(model.map(), post).verdict


def test_only_one_models_mode_and_posterior_are_compared(mixed):
    model = bf.Model("y ~ x", mixed)
    post = model.sample(seed=0)

    for mode, message in [
        (post, "a map"),
        (bf.Model("y ~ a", mixed).map(), "different formulas"),
        (bf.Model("y ~ x", pd.concat([mixed, mixed])).map(), "rows"),
    ]:
        with pytest.raises(bf.BayesfoundError, match=message):
            bf.map_vs_mcmc(mode, post)
