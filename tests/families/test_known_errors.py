import numpy as np
import pytest

import bayesfound as bf

STUDIES = {"y": [0.1, 0.3, 0.8, -0.2, 0.5], "se": [0.1, 0.2, 0.2, 0.3, 0.1]}


def test_random_effects_are_by_reml():
    summary = bf.Model("y ~ 1", STUDIES, se="se", priors="flat").map().summary()

    np.testing.assert_allclose(summary.estimate, [0.3274, 0.2820], atol=1e-3)
    assert summary.sd["Intercept"] == pytest.approx(0.1491, abs=1e-3)


def test_a_common_effect_is_the_precision_weighted_mean():
    summary = bf.Model("y ~ 1", STUDIES, se="se", priors={"*": "flat", "sigma": 0}).map().summary()

    found = summary.loc["Intercept", ["estimate", "sd"]]
    np.testing.assert_allclose(found, [0.3266, 0.0619], atol=1e-4)


def test_a_negative_error_is_named():
    with pytest.raises(bf.BayesfoundError, match="standard errors 'se' are negative in row 0"):
        bf.Model("y ~ 1", STUDIES | {"se": [-1, 1, 1, 1, 1]}, se="se")
