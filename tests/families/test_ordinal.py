import numpy as np
import pandas as pd
import pytest
from helpers import flat
from statsmodels.miscmodels.ordinal_model import OrderedModel

import bayesfound as bf

X, CLASSES = np.repeat([0, 1], 6), np.array([1, 1, 1, 2, 2, 3, 1, 2, 2, 3, 3, 3])
LABELS = ["low", "mid", "high"]
WORDS = np.array(LABELS)[CLASSES - 1]


@pytest.mark.parametrize(
    ("y", "family"),
    [
        (CLASSES, "ordinal"),
        (pd.Categorical(WORDS, LABELS, ordered=True), "ordinal"),
        (WORDS, bf.Ordinal(LABELS)),
    ],
)
def test_the_order_is_the_one_given(y, family):
    # The gap is fixed at its maximum likelihood value, since `map()` would choose it by REML.
    gap = {"gap[2]" if y is CLASSES else "gap[mid]": np.log(5)}
    model = bf.Model("y ~ x", {"x": X, "y": y}, family=family, priors={"*": "flat", **gap})
    estimates = model.map().summary().estimate

    assert estimates["x"] == pytest.approx(np.log(5), abs=1e-4)
    np.testing.assert_allclose(estimates.filter(like="cut["), [0, np.log(5)], atol=1e-4)


def test_unordered_text_is_refused():
    with pytest.raises(bf.BayesfoundError, match=r"bf\.Ordinal"):
        bf.Model("y ~ x", {"x": X, "y": WORDS}, family="ordinal")


@pytest.mark.slow
def test_a_declared_class_with_no_rows_has_almost_no_chance():
    fit = flat("y ~ 1", {"y": [1, 1, 2, 2, 2, 4]}, family=bf.Ordinal([1, 2, 3, 4]))
    chances = fit.predict()["estimate"].iloc[0]

    assert list(map(str, chances.index)) == ["1", "2", "3", "4"]
    np.testing.assert_allclose(chances, [1 / 3, 1 / 2, 0, 1 / 6], atol=0.03)
    assert chances.iloc[2] < 1e-6


@pytest.mark.slow
def test_five_classes_match_statsmodels():
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1, 2000)
    y = np.digitize(x + rng.logistic(size=2000), [1, 2.5, 3, 5])
    theirs = OrderedModel(y, x[:, None], distr="logit").fit(method="newton", disp=False)

    ours = flat("y ~ x", {"x": x, "y": y}, family="ordinal").summary()

    cuts = theirs.model.transform_threshold_params(theirs.params)[1:-1]
    np.testing.assert_allclose(ours.estimate.filter(like="cut["), cuts, atol=0.005)
    assert ours.estimate["x"] == pytest.approx(theirs.params[0], abs=0.002)
    assert ours.sd["x"] == pytest.approx(theirs.bse[0], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0, 0.7])
def test_the_check_finds_odds_that_are_not_proportional(spread):
    rng = np.random.default_rng(1)
    x = rng.uniform(-1, 1, 2000)
    y = np.digitize(x + np.exp(spread * x) * rng.logistic(size=2000), [-2, -0.5, 0.5, 2])

    check = bf.Model("y ~ x", {"x": x, "y": y}, family="ordinal").map().check()

    assert ("not proportional" in str(check)) == bool(spread)


def test_separated_classes_have_no_flat_mode():
    x = np.linspace(-1, 1, 60)
    with pytest.raises(bf.BayesfoundError, match="separation"):
        flat("y ~ x", {"x": x, "y": np.digitize(x, [-0.4, 0.4])}, family="ordinal")
