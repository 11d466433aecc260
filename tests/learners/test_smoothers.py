"""Nearest neighbours and local regression."""

import numpy as np
import pandas as pd
import pytest
from scipy.spatial import distance
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from statsmodels.nonparametric.kernel_regression import KernelReg

import bayesfound as bf

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def cloud(rows, columns, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) @ (np.eye(columns) + 0.3)
    y = np.sin(x[:, 0]) + 0.3 * rng.normal(size=rows)
    table = pd.DataFrame(x).add_prefix("x")
    return x, table.assign(y=y), " + ".join(table.columns)


@pytest.mark.parametrize("k", [1, 4, 25])
@pytest.mark.parametrize(
    ("columns", "metric"), [(1, "euclidean"), (3, "mahalanobis"), (20, "euclidean")]
)
def test_neighbours_match_scikit_learn(k, columns, metric):
    (x, table, terms), (z, new, _) = cloud(1500, columns), cloud(200, columns, 1)
    options = {"metric_params": {"VI": np.linalg.inv(np.cov(x.T))}} if columns == 3 else {}
    labels = np.array(["low", "mid", "top"])[np.digitize(table.y, [-0.3, 0.3])]

    mean = bf.knn(f"y ~ {terms}", table, k=k, metric=metric)
    vote = bf.knn(f"y ~ {terms}", table.assign(y=labels), k=k, metric=metric)

    regressor = KNeighborsRegressor(k, metric=metric, **options).fit(x, table.y)
    np.testing.assert_allclose(mean.predict(new).estimate, regressor.predict(z), atol=1e-12)
    np.testing.assert_allclose(mean.held_out()[0], regressor.predict(None), atol=1e-12)
    medians = np.median(table.y.to_numpy()[regressor.kneighbors(z)[1]], axis=1)
    np.testing.assert_allclose(mean.decide(new, loss="absolute").decision, medians)
    classifier = KNeighborsClassifier(k, metric=metric, **options).fit(x, labels)
    np.testing.assert_allclose(
        vote.predict(new)["estimate"], classifier.predict_proba(z), atol=1e-12
    )
    np.testing.assert_array_equal(vote.decide(new, loss="zero_one").decision, classifier.predict(z))


def test_close_points_far_from_the_centre_are_told_apart():
    x, table, terms = cloud(400, 12)
    x[:200] += 1e6
    table.iloc[:, :12] = x

    ours = bf.knn(f"y ~ {terms}", table, k=3).predict().estimate

    nearest = distance.cdist(x, x).argsort(axis=1)[:, :3]
    np.testing.assert_allclose(ours, table.y.to_numpy()[nearest].mean(axis=1))


def with_ties_shared(distances, y, k):
    edge = np.sort(distances, axis=1)[:, k - 1 : k]
    inside, tied = distances < edge - 1e-9, np.abs(distances - edge) <= 1e-9
    return (inside + tied * ((k - inside.sum(axis=1)) / tied.sum(axis=1))[:, None]) @ y / k


@pytest.mark.parametrize("metric", ["jaccard", "euclidean"])
@pytest.mark.parametrize("k", [1, 7, 300])
def test_ties_share_their_places(metric, k):
    x, table, terms = cloud(300, 6)
    table = (table.drop(columns="y") > 0.5).assign(y=table.y)
    distances = distance.cdist(x > 0.5, x > 0.5, metric)

    fit = bf.knn(f"y ~ {terms}", table, k=k, metric=metric)

    np.testing.assert_allclose(fit.predict().estimate, with_ties_shared(distances, table.y, k))
    np.fill_diagonal(distances, 99)
    np.testing.assert_allclose(fit.held_out()[0], with_ties_shared(distances, table.y, min(k, 299)))


def test_the_jaccard_distance_is_scikit_learn_s():
    rng = np.random.default_rng(0)
    x, z, y = rng.random((60, 400)) < 0.3, rng.random((40, 400)) < 0.3, rng.normal(size=60)
    theirs = KNeighborsRegressor(3, metric="jaccard").fit(x, y)
    is_clear = np.diff(theirs.kneighbors(z, 4)[0])[:, -1] > 0

    fit = bf.knn("y ~ .", pd.DataFrame(x).assign(y=y), k=3, metric="jaccard")

    ours = fit.predict(pd.DataFrame(z)).estimate
    np.testing.assert_allclose(ours[is_clear], theirs.predict(z)[is_clear])


def test_without_k_the_values_of_k_are_stacked():
    (_, table, _), (_, new, _) = cloud(400, 1), cloud(50, 1, 1)

    fit = bf.knn("y ~ x0", table)

    singles = [bf.knn("y ~ x0", table, k=k) for k in fit.weights.index]
    mixed = fit.weights.to_numpy() @ [each.predict(new).estimate for each in singles]
    np.testing.assert_allclose(fit.predict(new).estimate, mixed)
    errors = [np.mean((each.held_out()[0] - table.y) ** 2) for each in (fit, *singles)]
    assert errors[0] <= min(errors[1:])
    assert fit.weights.sum() == pytest.approx(1)
    assert singles[2].edf.sum() == pytest.approx(400 / fit.weights.index[2])


def test_whole_numbers_can_be_voted_on():
    table = {"x": [0, 1, 2, 10, 11, 12], "y": [1, 9, 1, 5, 5, 9]}

    fit = bf.knn("y ~ x", table, k=3)

    assert fit.decide({"x": [1, 11]}, loss="zero_one").decision.tolist() == [1, 5]
    assert fit.predict({"x": [1]}).estimate[0] == pytest.approx(11 / 3)


@pytest.mark.parametrize("degree", [0, 1])
@pytest.mark.parametrize("bandwidth", [[0.3], [0.5, 0.9], [1, 2, 0.7]])
def test_local_fits_match_statsmodels(degree, bandwidth):
    (x, table, terms), (z, new, _) = cloud(1100, len(bandwidth)), cloud(70, len(bandwidth), 1)
    theirs = KernelReg(table.y, x, "c" * len(bandwidth), ["lc", "ll"][degree], bw=bandwidth)

    fit = bf.local(f"y ~ {terms}", table, bandwidth=bandwidth, degree=degree)

    np.testing.assert_allclose(fit.predict(new).estimate, theirs.fit(z)[0], atol=1e-9)


KERNELS = {
    "gaussian": (0.8, lambda d: np.exp(-((d / 0.8) ** 2) / 2)),
    "epanechnikov": (2.5, lambda d: np.maximum(1 - (d / 2.5) ** 2, 0)),
    "tricube": (2.5, lambda d: np.maximum(1 - (d / 2.5) ** 3, 0) ** 3),
    "nearest": (30, lambda d: 1.0 * (d <= np.sort(d)[29])),
}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_local_fit_is_the_mode_of_a_weighted_model(kernel):
    (x, table, _), (bandwidth, weight) = cloud(150, 2), KERNELS[kernel]
    point = pd.DataFrame({"x0": [0.4], "x1": [-0.2]})
    weights = weight(np.linalg.norm(x - point.to_numpy(), axis=1))
    formula = "y ~ x0*x1 + I(x0**2) + I(x1**2)"
    used = table.assign(w=weights)[weights > 0]
    model = bf.Model(formula, used, var_weights="w", priors="flat")

    fit = bf.local("y ~ x0 + x1", table, bandwidth=bandwidth, degree=2, kernel=kernel)

    ours, columns = fit.predict(point), model.design().to_numpy()
    assert ours.estimate[0] == pytest.approx(model.map().predict(point).estimate[0], abs=1e-9)
    weighted = columns.T * used.w.to_numpy()
    row = model.design(point).to_numpy() @ np.linalg.solve(weighted @ columns, weighted)
    assert ours.sd[0] == pytest.approx(fit.sigma * np.linalg.norm(row))
    without = bf.local("y ~ x0 + x1", table.drop(7), bandwidth=bandwidth, degree=2, kernel=kernel)
    assert fit.held_out()[0, 7] == pytest.approx(without.predict(table[7:8]).estimate[7])


def test_the_chosen_bandwidth_has_the_least_leave_one_out_error():
    x, table, _ = cloud(150, 1)
    theirs = KernelReg(table.y, x, "c", "ll", bw="cv_ls")

    assert bf.local("y ~ x0", table).bandwidth["x0"] == pytest.approx(abs(theirs.bw[0]), rel=0.02)


def test_a_column_with_no_effect_gets_a_wide_bandwidth():
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 400))

    fit = bf.local("y ~ a + b", {"a": a, "b": b, "y": np.sin(9 * a) + rng.normal(0, 0.2, 400)})

    assert fit.bandwidth["b"] > 5 * fit.bandwidth["a"]


def test_far_from_all_data(wave):
    far = pd.DataFrame({"x": [0.5, 50, -1e6]}, index=["in", "out", "gone"])

    with pytest.warns(bf.BayesfoundWarning, match="'out', 'gone'.*cannot be trusted"):
        gaussian = bf.local("y ~ x", wave, bandwidth=0.05).predict(far)
    with pytest.warns(bf.BayesfoundWarning, match="'out', 'gone'.*is NaN"):
        compact = bf.local("y ~ x", wave, bandwidth=0.1, kernel="tricube").predict(far)

    np.testing.assert_allclose(gaussian.estimate[1:], wave.y.iloc[[-1, 0]])
    assert compact.isna().all(axis=1).tolist() == [False, True, True]


def test_too_few_rows_in_reach_lower_the_degree():
    fit = bf.local(
        "y ~ x", {"x": [0, 0, 5, 6], "y": [1, 3, 7, 9]}, bandwidth=2, degree=2, kernel="tricube"
    )

    np.testing.assert_allclose(fit.predict({"x": [0.5, 5.25]}).estimate, [2, 7.5])


@pytest.mark.parametrize("method", [bf.knn, bf.local])
def test_intervals_cover_new_observations(method):
    table, new = cloud(1500, 1)[1], cloud(3000, 1, 1)[1].query("abs(x0) < 3")

    fit = method("y ~ x0", table)

    interval = fit.predict(new, kind="observation", prob=0.9)
    assert new.y.between(interval.lower, interval.upper).mean() == pytest.approx(0.9, abs=0.025)
    assert fit.log_density(new).mean() == pytest.approx(fit.loo().elpd / 1500, abs=0.06)


@pytest.mark.parametrize("method", [bf.knn, bf.local])
def test_order_origin_and_missing_values(method, wave):
    new = pd.DataFrame({"x": [0.21, np.nan, 0.83]}, index=[30, 10, 20])
    moved = pd.concat([wave.assign(x=wave.x + 1e3, y=wave.y + 1e9)[::-1], new.assign(y=np.nan)])
    rng = np.random.default_rng(0)
    jitter = pd.Series(rng.uniform(0, 0.01, 40))

    first = method("y ~ x", wave.assign(x=wave.x + jitter)).predict(new)
    with pytest.warns(bf.BayesfoundWarning, match="Left out 3 rows"):
        second = method("y ~ x", moved.assign(x=moved.x + jitter.reindex(moved.index).values))

    assert first.index.tolist() == [30, 10, 20]
    assert first.isna().all(axis=1).tolist() == [False, True, False]
    np.testing.assert_allclose(second.predict(new + 1e3).estimate - 1e9, first.estimate, atol=1e-5)
    assert second.predict(new[:0]).shape == (0, 4)


@pytest.mark.parametrize("method", [bf.knn, bf.local])
def test_classes_get_probabilities(method, responses):
    table = responses.assign(answer=np.where(responses.event, "yes", "no"))

    two, three = method("answer ~ x + z", table), method("kind ~ x + z", table)

    ours = two.predict()
    assert ((ours.lower <= ours.estimate + 1e-12) & (ours.estimate <= ours.upper + 1e-12)).all()
    assert "the event is answer = yes" in str(two)
    assert bf.risk(two, table, "zero_one") == np.mean((ours.estimate > 0.5) != table.event)
    np.testing.assert_allclose(three.predict()["estimate"].sum(axis=1), 1)
    total = sum(np.exp(three.log_density(table.assign(kind=label))) for label in "pqr")
    np.testing.assert_allclose(total, 1)


@pytest.mark.parametrize(
    ("method", "formula", "options", "message"),
    [
        (bf.knn, "y ~ s(x)", {}, "term of a Model"),
        (bf.knn, "y ~ x:z", {}, "term of a Model"),
        (bf.knn, "y ~ 1", {}, "no predictor"),
        (bf.knn, "y ~ x", {"k": 121}, "120 rows"),
        (bf.knn, "y ~ x", {"k": 2.5}, "whole number"),
        (bf.knn, "y ~ x", {"metric": "cosine"}, "euclidean"),
        (bf.knn, "y ~ flag + x", {"metric": "jaccard"}, "'x' holds values"),
        (bf.local, "y ~ x + f", {}, "holds labels"),
        (bf.local, "y ~ x", {"degree": 3}, "0, 1 or 2"),
        (bf.local, "y ~ x", {"bandwidth": -1}, "positive"),
        (bf.local, "y ~ x", {"bandwidth": {"z": 1}}, "one for each"),
        (bf.local, "y ~ x", {"bandwidth": 0.3, "kernel": "nearest"}, "whole number of rows"),
    ],
)
def test_bad_requests_are_refused(mixed, method, formula, options, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        method(formula, mixed, **options)
