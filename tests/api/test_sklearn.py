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
        for each in (BayesClassifier(**options), LogisticRegression(alpha=0, tol=1e-10))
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


ORDINARY = {
    "lists": lambda x, y: (x.to_numpy().tolist(), y.tolist()),
    "objects": lambda x, y: (x.to_numpy(object), y.to_numpy(object)),
    "nullable": lambda x, y: (x.convert_dtypes(), y.convert_dtypes()),
    "sparse": lambda x, y: (x.astype("Sparse[float]"), y),
    "numbers as text": lambda x, y: (x.astype(str), y),
    "numbered columns": lambda x, y: (x.set_axis([3, 7], axis=1), y),
    "odd names": lambda x, y: (x.set_axis(["a `b`", "[*]"], axis=1), y),
    "parameters' names": lambda x, y: (x.set_axis(["sigma", "Intercept"], axis=1), y),
    "a column of y": lambda x, y: (x, y.to_frame()),
    "one weight for all": lambda x, y: (x, y, 1),
    "tiny weights": lambda x, y: (x, y, [1e-6] * len(y)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_what_scikit_learns_regressors_accept(mixed, name):
    x, y = mixed[["x", "a"]], mixed["y"]
    given = ORDINARY[name](x, y)

    found = BayesRegressor().fit(*given).predict(given[0])

    np.testing.assert_allclose(found, BayesRegressor().fit(x, y).predict(x), rtol=1e-6)


def test_one_row_and_several_responses(line):
    both = BayesRegressor("x", priors="flat").fit(line[["x"]], np.c_[line.y, -line.y])

    means, sd = both.predict(line[["x"]], return_std=True)

    np.testing.assert_allclose(means[2], [5, -5])
    assert sd.shape == (5, 2)
    assert BayesRegressor().fit([[1, 2]], [3]).predict([[1, 2]]) == pytest.approx([3], abs=0.01)
