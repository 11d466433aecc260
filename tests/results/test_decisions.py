"""decide(), risk() and bias_variance()."""

import numpy as np
import pandas as pd
import pytest
from helpers import flat
from scipy import optimize, special, stats

import bayesfound as bf

COSTS = pd.DataFrame({"treat": [0, 3], "wait": [10, 0], "refer": [1.5, 1.5]}, index=["ill", "well"])


@pytest.fixture(scope="module")
def patients(responses):
    return responses.assign(state=np.where(responses.event, "ill", "well"))


def test_the_mean_and_the_median_of_a_t(line):
    fit, new = flat("y ~ x", line), pd.DataFrame({"x": [2, np.nan]}, index=["a", "b"])
    sd = fit.predict(new, kind="observation").sd["a"]

    squared, absolute = (fit.decide(new, loss=loss) for loss in ("squared", "absolute"))

    assert squared.loc["a"].tolist() == pytest.approx([5, sd**2])
    assert absolute.decision["a"] == pytest.approx(5)
    assert absolute.expected_loss["a"] == pytest.approx(sd * stats.t(3).expect(abs), rel=0.005)
    assert squared.loc["b"].isna().all()
    assert absolute.loc["b"].isna().all()


def test_the_median_of_a_posterior_mixture(mixed):
    posterior, new = bf.Model("y ~ x", mixed.head(8)).sample(seed=0), {"x": [9.0]}
    means, sigma = posterior.predict_draws(new).values.ravel(), posterior.samples()["sigma"]

    exact = optimize.brentq(lambda y: stats.norm.cdf(y, means, sigma).mean() - 0.5, -99, 99)

    assert posterior.decide(new, loss="absolute").decision[0] == pytest.approx(exact, abs=1e-5)


def test_a_skewed_response_has_its_median_below_its_mean(responses):
    posterior = bf.Model("amount ~ x", responses, family="gamma").sample(seed=0)
    mean, shape = posterior.predict_draws({"x": [0]}).values.ravel(), posterior.samples()["shape"]

    squared, absolute = (
        posterior.decide({"x": [0]}, loss=name) for name in ("squared", "absolute")
    )

    assert squared.decision[0] == pytest.approx(mean.mean())
    below = stats.gamma.cdf(absolute.decision[0], shape, scale=mean / shape).mean()
    assert below == pytest.approx(0.5, abs=0.025)


def pinball(truth, action):
    return np.maximum(0.9 * (truth - action), 0.1 * (action - truth))


def test_a_function_is_minimised_over_all_numbers(mixed):
    fit, new = flat("y ~ x", mixed), pd.DataFrame({"x": [1, np.nan, 2]})
    interval = fit.predict(new, kind="observation", prob=0.8)

    def one_at_a_time(truth, action):
        return 0.9 * (truth - action) if truth > action else 0.1 * (action - truth)

    for loss, error in ((pinball, 0.005), (one_at_a_time, 0.03)):
        np.testing.assert_allclose(fit.decide(new, loss=loss).decision, interval.upper, atol=error)
    outside = fit.decide(new, loss=lambda truth, action: (action + 30 * truth) ** 2)
    np.testing.assert_allclose(outside.decision, -30 * interval.estimate, rtol=1e-5)
    listed = fit.decide(new, loss=pinball, actions=[0, 14, 50]).decision
    np.testing.assert_array_equal(listed, [14, np.nan, 14])


@pytest.mark.parametrize("rate", [0.4, 10.5, 2000.5])
def test_counts_have_exact_modes_and_whole_quantiles(rate):
    table = {"y": [0, 1], "e": [1, 1]}
    priors = {"Intercept": 0.0}
    fit = bf.Model("y ~ 1 + offset(log(e))", table, family="poisson", priors=priors).map()

    mode, upper = (fit.decide({"e": [rate]}, loss=loss) for loss in ("zero_one", pinball))

    assert mode.decision[0] == int(rate)
    assert mode.expected_loss[0] == pytest.approx(1 - stats.poisson.pmf(int(rate), rate))
    assert upper.decision[0] % 1 == 0
    assert upper.decision[0] == pytest.approx(stats.poisson.ppf(0.9, rate), abs=0.1 * rate**0.5 + 1)


@pytest.mark.parametrize("method", ["map", "sample"])
def test_a_table_of_costs_can_refer(patients, method):
    model = bf.Model("state ~ x + v0", patients, family="bernoulli", event="ill")
    fit = model.map() if method == "map" else model.sample(seed=0)
    ill = fit.predict().estimate

    ours = fit.decide(loss=COSTS.iloc[::-1])

    expected = np.where(ill > 0.5, "treat", np.where(ill < 0.15, "wait", "refer"))
    np.testing.assert_array_equal(ours.decision, expected)
    np.testing.assert_allclose(
        ours.expected_loss, np.minimum(1.5, np.minimum(3 - 3 * ill, 10 * ill))
    )
    same = fit.decide(loss=lambda truth, action: COSTS.loc[truth, action], actions=COSTS.columns)
    pd.testing.assert_frame_equal(same, ours)
    paid = np.mean([COSTS.loc[pair] for pair in zip(patients.state, expected, strict=True)])
    assert bf.risk(fit, patients, loss=COSTS) == pytest.approx(paid)
    np.testing.assert_allclose(fit.decide(loss="squared").decision, ill)
    assert bf.risk(fit, patients) == pytest.approx(np.mean((ill - patients.event) ** 2))


def test_the_likeliest_of_several_classes(responses):
    fit = bf.Model("kind ~ x", responses, family="categorical").map()
    chances = fit.predict()["estimate"]

    ours = fit.decide(loss="zero_one")

    np.testing.assert_array_equal(ours.decision, chances.idxmax(axis=1))
    np.testing.assert_allclose(ours.expected_loss, 1 - chances.max(axis=1))
    assert bf.risk(fit, loss="zero_one") == np.mean(ours.decision != responses.kind)


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1), (2.5, 7.0), (False, True)])
def test_least_squares_decides_the_nearer_label(labels):
    table = pd.DataFrame({"x": [0, 1, 2, 5, 6, 7], "y": np.array(labels)[[0, 0, 1, 0, 1, 1]]})
    fit = flat("y ~ x", table)
    boundary = (np.mean(labels) - fit.coef["Intercept"]) / fit.coef["x"]

    ours = fit.decide({"x": [-99, boundary - 1e-6, boundary + 1e-6, 99]}, loss="zero_one")

    np.testing.assert_array_equal(ours.decision, np.repeat(labels, 2), strict=True)
    np.testing.assert_allclose(ours.expected_loss, [0, 0.5, 0.5, 0], atol=1e-5)
    assert bf.risk(fit, table, loss="zero_one") == pytest.approx(2 / 6)


@pytest.mark.parametrize("labels", [[4, 6, 8], [False, True, True]])
def test_a_categorical_s_numbers_stay_numbers(labels):
    table = pd.DataFrame({"x": np.arange(9), "y": pd.Categorical(np.repeat(labels, 3))})

    for fit in bf.knn("y ~ x", table, k=1), bf.Model("y ~ x", table, family="categorical").map():
        ours = fit.decide(table[::8], loss=lambda truth, action: abs(truth - action)).decision
        assert ours.tolist() == labels[::2]
        assert bf.risk(fit, table[::8], "zero_one") == 0


def test_a_quantile_is_not_the_mean(responses):
    fit = bf.Model("y ~ x", responses, family=bf.Quantile(0.9)).map()

    ours = fit.decide(loss="squared").decision

    gap = fit.summary().estimate["sigma"] * (1 / 0.9 - 1 / 0.1)
    np.testing.assert_allclose(ours, fit.predict().estimate + gap)


def test_risk_counts_weights_and_says_what_it_leaves_out(line):
    table = line.assign(n=[1, 2, 3, 4, 5])
    fit = flat("y ~ x", table, freq_weights="n")
    errors = np.abs(table.y - fit.predict().estimate)

    with pytest.warns(bf.BayesfoundWarning, match="leaves out 2 rows of 7"):
        ours = bf.risk(
            fit,
            pd.concat([table, table[:1].assign(y=np.nan), table[:1].assign(x=np.nan)]),
            "absolute",
        )

    assert ours == pytest.approx(np.average(errors, weights=table.n))


def test_a_mode_with_corners_decides_too(responses):
    fit = bf.Model("wild ~ x", responses, family="laplace").map()

    for loss in ("squared", "absolute"):
        ours = fit.decide(loss=loss)
        np.testing.assert_allclose(ours.decision, fit.predict().estimate, atol=1e-6)
        assert (ours.expected_loss > 0).all()


@pytest.mark.parametrize(
    ("response", "family", "loss", "message"),
    [
        ("y", "gaussian", "zero_one", "is for classes"),
        ("y", "gaussian", COSTS, "is for classes"),
        ("y", "gaussian", "mse", "'squared'"),
        ("y", "gaussian", lambda truth: truth, "truth, action"),
        ("y", "gaussian", lambda truth, action: np.log(truth / action) ** 2, "not finite"),
        ("kind", "categorical", "squared", "not numbers"),
        ("state", "bernoulli", COSTS.T, "Rows are the true classes"),
        ("state", "bernoulli", COSTS.replace(10, np.nan), "finite"),
    ],
)
def test_bad_losses_are_refused(patients, response, family, loss, message):
    fit = bf.Model(f"{response} ~ x", patients, family=family).map()

    with pytest.raises(bf.BayesfoundError, match=message):
        fit.decide(loss=loss)


@pytest.mark.long
def test_bias_and_variance_of_linear_smoothers_have_their_closed_forms():
    x, noise = np.sort(np.random.default_rng(0).random(30)), 0.3
    truth, cubic = np.sin(6 * x), np.vander(x, 4)
    gaps, centred = np.abs(np.subtract.outer(x, x)), cubic[:, :3] - cubic[:, :3].mean(axis=0)
    smoothers = {
        "cubic": cubic @ np.linalg.pinv(cubic),
        "ridge": 1 / 30
        + centred @ np.linalg.solve(centred.T @ centred + 0.01 * np.eye(3), centred.T),
        "neighbours": (gaps.argsort(axis=1).argsort(axis=1) < 7) / 7,
        "kernel": special.softmax(-((gaps / 0.1) ** 2) / 2, axis=1),
    }
    learners = {
        "cubic": lambda table: flat("y ~ poly(x, 3)", table),
        "ridge": lambda table: flat(
            "y ~ ridge(x, I(x**2), I(x**3), lam=0.01, standardize=False)", table
        ),
        "neighbours": lambda table: bf.knn("y ~ x", table, k=7),
        "kernel": lambda table: bf.local("y ~ x", table, bandwidth=0.1, degree=0),
    }

    ours = bf.bias_variance(
        learners, truth=lambda x: np.sin(6 * x), x=x, noise=noise, repeats=300, seed=0
    )

    for name, smoother in smoothers.items():
        bias, variance = smoother @ truth - truth, noise**2 * np.sum(smoother**2) / 30
        error = 2 * noise * np.linalg.norm(bias @ smoother) / 30 / 300**0.5 + variance / 300
        assert ours.bias2[name] == pytest.approx(np.mean(bias**2), abs=4 * error)
        assert ours.variance[name] == pytest.approx(variance, rel=0.15)
        assert ours.edf[name] == pytest.approx(np.trace(smoother))
    np.testing.assert_allclose(ours.noise + ours.bias2 + ours.variance, ours.risk)
    np.testing.assert_allclose(ours.noise + ours.approximation + ours.estimation, ours.risk)
    least = np.mean((smoothers["cubic"] @ truth - truth) ** 2)
    np.testing.assert_allclose(ours.approximation[:2], least)
    assert ours.noise.tolist() == [noise**2] * 4
    assert len(ours.plot().axes[0].lines) == 4


def test_bias_and_variance_at_other_inputs_repeat_with_the_seed():
    options = {
        "truth": lambda t: t.a * t.b,
        "x": {"a": [0, 1, 0, 1], "b": [0, 0, 1, 1]},
        "noise": 0,
    }
    learners = {"plane": lambda table: flat("y ~ a + b", table)}

    ours = bf.bias_variance(learners, **options, at={"a": [2], "b": [2]}, repeats=2, seed=0)

    assert ours.loc["plane", ["bias2", "variance"]].tolist() == pytest.approx([2.25**2, 0])
    with pytest.raises(bf.BayesfoundError, match="returned a Model"):
        bf.bias_variance({"plane": lambda table: bf.Model("y ~ a", table)}, **options)
    with pytest.raises(bf.BayesfoundError, match="the truth is of y"):
        bf.bias_variance({"log": lambda table: flat("log(y + 1) ~ a", table)}, **options)
    assert ours.round(2).sort_values("risk").plot().axes[0].get_ylabel() == "mean squared error"
    assert type(ours[["risk"]]) is pd.DataFrame
