"""The scikit-learn estimators."""

import numpy as np
import pytest
from sklearn.ensemble import AdaBoostClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import bayesfound as bf
from bayesfound.sklearn import BayesClassifier, BayesRegressor


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [BayesRegressor(), BayesClassifier()], ids=repr)
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator, on_fail=None)

    assert len(results) > 50
    assert [each["check_name"] for each in results if each["status"] == "failed"] == []


def test_flat_priors_give_scikit_learns_answers(responses):
    x, weights = responses[["x", "z"]].to_numpy(), responses["trials"]
    options = {"formula": "x0 + x1", "priors": "flat"}

    ours, theirs = (
        each.fit(x, responses["y"], weights).predict(x)
        for each in (BayesRegressor(**options), LinearRegression())
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-9)

    ours, theirs = (
        each.fit(x, responses["kind"]).predict_proba(x)
        for each in (BayesClassifier(**options), LogisticRegression(C=np.inf, tol=1e-10))
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_search_over_formulas_finds_the_curve(mixed):
    grid = {"formula": ["x + a + f + z", "x + a + f + s(z)"]}

    search = GridSearchCV(BayesRegressor(), grid, cv=3).fit(mixed.drop(columns="y"), mixed["y"])

    assert search.best_params_ == {"formula": "x + a + f + s(z)"}


def test_a_pipeline_samples_and_repeats(responses):
    x, y = responses[["x", "v0"]], responses["event"].map({0: "no", 1: "yes"})
    pipeline = make_pipeline(StandardScaler(), BayesClassifier(method="sample", random_state=0))

    first, second = (cross_val_score(pipeline, x, y, cv=2, scoring="neg_log_loss") for _ in "12")

    np.testing.assert_array_equal(first, second)
    assert first.mean() > np.log(0.5)
    assert isinstance(pipeline.fit(x, y)[-1].fit_, bf.Posterior)


def test_the_standard_deviation_is_a_new_observations(line):
    estimator = BayesRegressor("x").fit(line[["x"]], line["y"])

    sd = estimator.predict(line[["x"]], return_std=True)[1]

    np.testing.assert_allclose(sd, bf.Model("y ~ x", line).map().predict(kind="observation").sd)


def test_sparse_columns_and_boosting(responses):
    encoded = make_pipeline(OneHotEncoder(), BayesRegressor()).fit(responses[["g"]], responses["y"])
    boosted = AdaBoostClassifier(BayesClassifier(), n_estimators=3)

    assert encoded.score(responses[["g"]], responses["y"]) > 0
    x, y = responses[["x", "v0"]], responses["event"]
    assert boosted.fit(x, y).score(x, y) > 0.55


def test_levels_and_classes_keep_their_names_and_order(responses):
    x, y = responses[["x", "g"]], responses["kind"].map({"p": 9, "q": 10, "r": 11})

    many = BayesClassifier("x + C(g)").fit(x, y)
    two = BayesClassifier("x", family="hinge").fit(x, y.clip(upper=10))

    assert "C(g)[T.1][10]" in many.fit_.coef
    np.testing.assert_array_equal(two.predict(x), np.where(two.decision_function(x) > 0, 10, 9))
    with pytest.raises(bf.BayesfoundError, match="family"):
        BayesClassifier(family="gaussian").fit(x, y.clip(upper=10))
