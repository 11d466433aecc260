"""Intervals of the scales and of new observations, where they are easily too narrow."""

import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import flat

import bayesfound as bf


@pytest.mark.parametrize(("family", "name"), [("gamma", "shape"), ("negative_binomial", "theta")])
@pytest.mark.parametrize("term", ["s(x, k=10)", "x + (1|g)"])
def test_a_term_that_vanishes_leaves_the_other_scales_their_sds(family, name, term):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 2, 200)
        y = np.exp(x) * rng.gamma(3, 1 / 3, 200)
        table = {
            "x": x,
            "g": np.arange(200) % 10,
            "y": y if family == "gamma" else rng.poisson(5 * y),
        }

        found, line = (bf.Model(f"y ~ {t}", table, family=family).map() for t in (term, "x"))

        assert found.summary().sd[name] == pytest.approx(line.summary().sd[name], rel=0.15)


@pytest.mark.parametrize("prior", ["jeffreys", dist.LogNormal(0, 100)], ids=["exact", "nearly"])
def test_a_new_observation_under_jeffreys_prior_is_students(line, prior):
    fit = bf.Model("y ~ x", line, priors={"*": "flat", "sigma": prior}).map()
    least_squares = flat("y ~ x", line).summary()

    found = fit.predict({"x": [2]}, kind="observation").iloc[0]

    assert [found.lower, found.upper] == pytest.approx([5 - 0.382, 5 + 0.382], abs=5e-4)
    np.testing.assert_allclose(fit.summary().iloc[:, 2:], least_squares.iloc[:, 2:], rtol=1e-3)


@pytest.mark.filterwarnings("ignore:.*(aliased|It takes those)")
@pytest.mark.parametrize("terms", ["x + twice + one", "one + twice + x"])
def test_columns_that_always_moved_together_cannot_be_predicted_apart(line, terms):
    fit = flat(f"y ~ {terms}", line.assign(twice=2 * line.x, one=3))

    with pytest.warns(bf.BayesfoundWarning, match="row 2 .* It is NaN"):
        found = fit.predict({"x": 10, "twice": [20, 20, 0], "one": [3, 4, 3]})

    np.testing.assert_allclose(found.estimate, [20.84, 20.84, np.nan])
