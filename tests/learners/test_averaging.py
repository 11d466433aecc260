"""Evidence, leave-one-out scores, compare() and average()."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from helpers import flat
from scipy import optimize, special, stats

import bayesfound as bf
from bayesfound.learners.simplex import stack_densities, stack_squares
from bayesfound.results.fits.loo import Loo


def assert_evidence(posterior, exact, largest_error):
    ours = posterior.log_evidence()
    assert ours.se < largest_error
    assert ours == pytest.approx(exact, abs=4 * ours.se + 1e-3)


def half_t(log_scale, size):
    return np.log(2) + stats.t.logpdf(np.exp(log_scale), 3, scale=2.5 * size) + log_scale


def test_evidence_of_a_conjugate_model(line):
    table = line.assign(w=[1, 2, 0.5, 1, 3])
    priors = {"Intercept": dist.Normal(1, 3), "x": dist.Normal(-1, 2), "sigma": 0.5}
    covariance = 9 + 4 * np.outer(line.x, line.x) + np.diag(0.25 / table.w)

    ours = bf.Model("y ~ x", table, priors=priors, var_weights="w").sample(seed=0).log_evidence()

    assert ours == pytest.approx(stats.multivariate_normal(1 - line.x, covariance).logpdf(line.y))
    assert ours.se == 0


def test_evidence_of_a_normal_inverse_gamma_model(mixed):
    root = dist.transforms.PowerTransform(-0.5)
    priors = {"sigma": dist.TransformedDistribution(dist.Gamma(3.0, 2.0), root)}
    model = bf.Model("y ~ 0 + ridge(x, z, a, lam=0.2, standardize=False)", mixed, priors=priors)
    columns = mixed[["x", "z", "a"]].to_numpy()
    shape = 2 / 3 * (np.eye(120) + columns @ columns.T / 0.2)

    assert_evidence(
        model.sample(seed=0), stats.multivariate_t(shape=shape, df=6).logpdf(mixed.y), 0.01
    )


@pytest.mark.parametrize("engine", ["auto", "nuts"])
def test_evidence_of_a_smooth_matches_quadrature(wave, engine):
    model, spread = bf.Model("y ~ s(x, k=8)", wave), wave.y.std()
    design, (log_sigma, log_tau) = model.design().to_numpy(), np.linspace([-3, -3], [-1, 4], 120).T
    free, densities = np.linalg.qr(design[:, :2])[0], []
    for value in log_tau:
        covariance = (2.5 * spread) ** 2 * 40 * free @ free.T
        values, vectors = np.linalg.eigh(
            covariance + np.exp(2 * value) * design[:, 2:] @ design[:, 2:].T
        )
        sds = np.sqrt(values[None] + np.exp(2 * log_sigma)[:, None])
        own = stats.norm.logpdf((wave.y - wave.y.mean()).to_numpy() @ vectors, 0, sds).sum(axis=1)
        densities.append(own + half_t(log_sigma, spread) + half_t(value, spread))
    exact = special.logsumexp(densities) + np.log(2 / 119 * 7 / 119)

    assert_evidence(model.sample(seed=0, engine=engine, target_accept=0.95), exact, 0.01)


@pytest.mark.parametrize("slope", [dist.Normal(0, 3), dist.Exponential(0.5)])
def test_evidence_of_a_small_logistic_model_matches_quadrature(responses, slope):
    table, (a, b) = responses.head(15), np.meshgrid(*[np.linspace(-11.99, 11.99, 1200)] * 2)
    priors = {"Intercept": dist.Normal(0, 2), "x": slope}
    theirs = stats.norm(0, 3) if isinstance(slope, dist.Normal) else stats.expon(scale=2)
    density = stats.norm.logpdf(a, 0, 2) + theirs.logpdf(b)
    for x, event in zip(table.x, table.event, strict=True):
        density += special.log_expit((2 * event - 1) * (a + b * x))

    posterior = bf.Model("event ~ x", table, family="bernoulli", priors=priors).sample(2000, seed=0)

    assert_evidence(posterior, special.logsumexp(density) + 2 * np.log(0.02), 0.03)


def test_evidence_of_small_groups_of_counts_matches_quadrature(responses):
    table, log_tau, z = responses.head(30), np.linspace(-8, 2, 200), np.linspace(-7, 7, 801)
    rates, density = np.exp(1 + np.outer(np.exp(log_tau), z)), half_t(log_tau, 1)
    for _, counts in table.groupby("g")["count"]:
        own = sum(stats.poisson.logpmf(count, rates) for count in counts) + stats.norm.logpdf(z)
        density += special.logsumexp(own, axis=1) + np.log(z[1] - z[0])

    model = bf.Model("count ~ (1|g)", table, family="poisson", priors={"Intercept": 1.0})

    assert_evidence(model.sample(seed=0), special.logsumexp(density) + np.log(10 / 199), 0.03)


def test_evidence_of_a_lasso_matches_quadrature(mixed):
    table, slope = mixed.head(12).assign(y=lambda t: t.y - 12), np.linspace(-4, 4, 8001)
    priors, formula = {"sigma": 1.5}, "y ~ 0 + lasso(x, lam=9, standardize=False)"
    density = stats.norm.logpdf(table.y, np.outer(slope, table.x), 1.5).sum(axis=1)
    density += stats.laplace.logpdf(slope, scale=2 * 1.5**2 / 9)

    posterior = bf.Model(formula, table, priors=priors).sample(seed=0)

    assert_evidence(posterior, special.logsumexp(density) + np.log(0.001), 0.03)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.long
def test_correlations_of_effects_that_are_absent_change_no_evidence(responses, family):
    tiny = {"(1 + x + z|g)": dist.LogNormal(-9, 0.1)}

    without, ours = (
        bf.Model(f"count ~ x{terms}", responses, family=family, priors=priors).sample(seed=0)
        for terms, priors in (("", None), (" + (1 + x + z|g)", tiny))
    )

    assert ours.log_evidence() == pytest.approx(without.log_evidence(), abs=0.1)


def test_an_improper_prior_has_no_evidence(mixed):
    posterior = bf.Model("y ~ x", mixed, priors={"x": "flat"}).sample(seed=0)

    with pytest.raises(bf.BayesfoundError, match="'x' is improper"):
        posterior.log_evidence()


def test_leaving_one_out_matches_refitting(mixed):
    table, priors = mixed.head(30), {"*": "flat", "sigma": "jeffreys"}
    refits = [(flat("y ~ x + z", table.drop(i)), table.loc[[i]]) for i in table.index]
    scores = [fit.log_density(row).item() for fit, row in refits]
    means = [fit.predict(row).estimate.item() for fit, row in refits]

    mode = flat("y ~ x + z", table)
    posterior = bf.Model("y ~ x + z", table, priors=priors).sample(seed=0)

    assert "leverages" in str(mode.loo())
    np.testing.assert_allclose(mode.loo().elpd_i, scores)
    np.testing.assert_allclose(mode.held_out()[0], means)
    np.testing.assert_allclose(posterior.loo().elpd_i, scores, rtol=0.03)
    np.testing.assert_allclose(posterior.held_out()[0], means, atol=0.03)


def test_held_out_probabilities_match_refitting(responses):
    def fit(table):
        return flat("event ~ x + v0", table, family="bernoulli")

    exact = [fit(responses.drop(i)).predict(responses.loc[[i]]).estimate.item() for i in range(10)]

    np.testing.assert_allclose(fit(responses).held_out()[0, :10], exact, atol=1e-3)


@pytest.mark.parametrize("shift", [0, -800])
def test_stacking_survives_tiny_densities(shift):
    scores = np.log([[0.8, 0.2], [0.8, 0.2], [0.2, 0.8]]) + shift

    np.testing.assert_allclose(stack_densities(scores), [7 / 9, 2 / 9], atol=1e-7)
    np.testing.assert_allclose(stack_densities(scores[:, ::-1]), [2 / 9, 7 / 9], atol=1e-7)


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_stacking_weights_go_by_name(names):
    data, densities = {"y": [0, 1, 3]}, {"a": [0.8, 0.8, 0.2], "b": [0.2, 0.2, 0.8]}
    fits = {name: bf.Model("y ~ 1", data).map() for name in names}
    for name, fit in fits.items():
        scores = fit.loo().elpd_i.copy(data=np.log(densities[name]) - 800)
        fit.loo = lambda group, scores=scores: Loo.pointwise(scores, 0, "given")

    for weights in (bf.average(fits).weights, bf.compare(fits).weight):
        assert weights.to_dict() == pytest.approx({"a": 7 / 9, "b": 2 / 9})


@pytest.mark.parametrize("seed", range(20))
def test_no_weights_beat_the_stacked_ones(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_t(2, (rng.integers(2, 300), 6)) * 10.0 ** rng.uniform(-2, 2, (1, 6))
    values[:, 5] = values[:, 4]
    rivals = np.vstack([np.eye(6), rng.dirichlet(np.full(6, 0.3), 300)])

    for stack, score in (
        (stack_densities, lambda w: -special.logsumexp(values, 1, b=w[None]).mean()),
        (stack_squares, lambda w: np.log(np.square(values @ w).mean() + 1e-20)),
    ):
        weights = stack(values)
        assert weights.min() >= 0
        assert weights.sum() == pytest.approx(1)
        assert score(weights) <= min(score(0.99 * weights + 0.01 * w) for w in rivals) + 1e-6


@pytest.fixture(scope="module")
def fits(mixed):
    formulas = {"slope": "y ~ x + a", "wave": "y ~ s(z, k=6)"}
    return {name: bf.Model(text, mixed).sample(seed=0) for name, text in formulas.items()}


def test_weights_go_by_name_and_match_arviz(fits):
    import arviz_stats

    theirs = arviz_stats.compare({name: fit.to_arviz() for name, fit in fits.items()})

    for order in (fits, dict(reversed(fits.items()))):
        ours = bf.compare(order)
        assert ours.index.tolist() == theirs.index.tolist()
        np.testing.assert_allclose(ours[["elpd", "weight"]], theirs[["elpd", "weight"]], rtol=0.04)
        np.testing.assert_allclose(ours.elpd_diff, ours.elpd - ours.elpd.max())
        assert ours.dse.iloc[1] == pytest.approx(theirs.dse.iloc[1], rel=0.1)
        np.testing.assert_allclose(bf.average(order).weights[ours.index], ours.weight, atol=1e-6)
    evidence = [fit.log_evidence() for fit in fits.values()]
    np.testing.assert_allclose(bf.average(fits, "evidence").weights, special.softmax(evidence))
    assert bf.average(fits).loo().elpd > ours.elpd.max()


def test_an_average_predicts_by_the_true_mixture(fits, mixed):
    average, new = bf.average(fits, {"wave": 3, "slope": 1}), mixed.head(1).assign(x=9.0)
    means = np.array([fit.predict_draws(new).values.ravel() for fit in fits.values()])
    sigmas, shares = (
        np.array([fit.samples()["sigma"] for fit in fits.values()]),
        np.array([0.25, 0.75]),
    )

    def below(y):
        return shares @ stats.norm.cdf(y, means, sigmas).mean(axis=1)

    ours, mean = average.predict(new, kind="observation", prob=0.9).iloc[0], shares @ means.mean(1)
    assert ours.estimate == pytest.approx(mean)
    assert ours.sd**2 == pytest.approx(shares @ ((means - mean) ** 2 + sigmas**2).mean(axis=1))
    assert [below(ours.lower), below(ours.upper)] == pytest.approx([0.05, 0.95], abs=0.003)
    assert below(average.decide(new, loss="absolute").decision[0]) == pytest.approx(0.5, abs=0.005)
    density = shares @ stats.norm.pdf(new.y[0], means, sigmas).mean(axis=1)
    assert average.log_density(new)[0] == pytest.approx(np.log(density))
    upper = average.predict(new).upper[0]
    assert shares @ (means <= upper).mean(axis=1) == pytest.approx(0.975, abs=1e-3)
    assert np.isin(average.predict_draws(new), means[0]).mean() == pytest.approx(0.25, abs=1e-3)
    assert average.predict(new.assign(z=np.nan)).isna().all(axis=None)
    assert average.predict(new[:0]).shape == (0, 4)
    alone = bf.average(fits, {"wave": 1, "slope": 0})
    pd.testing.assert_frame_equal(alone.predict(new), fits["wave"].predict(new))


@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_any_fit_can_be_stacked_by_a_loss(fits, mixed, loss):
    members = {
        "posterior": fits["wave"],
        "lasso": bf.Model("y ~ lasso(x, a, f, lam=3)", mixed).map(),
        "neighbours": bf.knn("y ~ x + scale(z)", mixed, k=5),
    }
    held_out = np.vstack([fit.held_out() for fit in members.values()]).T

    def score(weights):
        errors = mixed.y - held_out @ weights
        return np.mean(errors**2 if loss == "squared" else np.abs(errors))

    average = bf.average(members, loss=loss)

    best = optimize.minimize(lambda v: score(special.softmax(v)), np.zeros(3), method="Nelder-Mead")
    assert score(average.weights) < best.fun * (1 + 1e-3)
    ours = average.predict(kind="observation")
    each = [fit.predict().estimate for fit in members.values()]
    np.testing.assert_allclose(ours.estimate, average.weights.to_numpy() @ each)
    assert mixed.y.between(ours.lower, ours.upper).mean() > 0.9
    assert (
        bf.risk(members["lasso"], loss=loss)
        < score([0, 1, 0])
        < 1.3 * bf.risk(members["lasso"], loss=loss)
    )
    with pytest.raises(bf.BayesfoundError, match=r"'lasso' has no leave-one-out.*a loss"):
        bf.average(members)


def test_classifiers_of_every_kind_can_be_averaged(responses):
    table = responses.assign(y=2 * responses.event - 1)
    members = {
        "least squares": flat("y ~ x + v0", table),
        "machine": bf.Model("y ~ gp(x, z, width=1, lam=1)", table, family="hinge").map(),
        "logistic": bf.Model("y ~ s(z)", table, family="bernoulli").map(),
        "flipped": bf.Model("y ~ x", table, family="bernoulli", event=-1).map(),
        "neighbours": bf.knn("y ~ x", table, k=9),
    }
    means = [fit.predict().estimate for fit in members.values()]
    chances = [
        (means[0] + 1).clip(0, 2) / 2,
        means[1] > 0,
        means[2],
        1 - means[3],
        (means[4] + 1) / 2,
    ]

    equal, stacked = bf.average(members, "equal"), bf.average(members, loss="zero_one")

    ours = equal.predict()
    np.testing.assert_allclose(ours.estimate, np.mean(chances, axis=0))
    assert ((ours.lower >= 0) & (ours.lower < ours.upper) & (ours.upper <= 1)).all()
    np.testing.assert_array_equal(
        equal.decide(loss="zero_one").decision, np.sign(ours.estimate - 0.5)
    )
    brier = [np.mean((fit.held_out()[0] - table.event) ** 2) for fit in (stacked, equal)]
    assert brier[0] < brier[1]
    with pytest.raises(bf.BayesfoundError, match="cannot be compared"):
        bf.compare(members)
    alone = bf.average(members, dict.fromkeys(members, 0) | {"least squares": 1})
    np.testing.assert_allclose(alone.predict().estimate, chances[0])
    for call in (alone.log_density, alone.predict_draws):
        with pytest.raises(bf.BayesfoundError):
            call()


def test_one_classification_may_be_spelled_in_several_ways(responses):
    table = responses.assign(y=np.where(responses.event, "ill", "well"), n=responses.g % 3)
    logistic, line = flat("y ~ x", table, family="bernoulli"), flat("I(y == 'ill') ~ x", table)
    classes, vote = flat("n ~ x", table, family="categorical"), bf.knn("C(n) ~ x", table, k=3)
    numbers = {k: bf.knn("n ~ x", table, k=k) for k in (3, 9)}

    two = bf.average({"line": line, "logistic": logistic}, "equal")

    well = (logistic.predict().estimate + 1 - line.predict().estimate.clip(0, 1)) / 2
    np.testing.assert_allclose(two.predict().estimate, well)
    three = bf.average({"classes": classes, "vote": vote}, "equal").decide(loss="zero_one")
    shares = (classes.predict()["estimate"] + vote.predict()["estimate"]) / 2
    np.testing.assert_array_equal(three.decision, shares.idxmax(axis=1))
    alone = bf.average(numbers, {3: 1, 9: 0})
    assert bf.risk(alone, loss="zero_one") == bf.risk(vote, loss="zero_one")
    with pytest.raises(bf.BayesfoundError, match=r"C\(n\)"):
        bf.average({"classes": classes, **numbers}, loss="zero_one")


def test_an_average_of_classes_and_of_counts(responses):
    kinds = {"model": bf.Model("kind ~ x", responses, family="categorical").map()}
    kinds["neighbours"] = bf.knn("kind ~ x + z", responses)
    counts = {
        f: bf.Model("bursts ~ x", responses, family=f).map()
        for f in ("poisson", "negative_binomial")
    }

    classes, count = bf.average(kinds, "equal").predict(), bf.average(counts, "equal")

    np.testing.assert_allclose(
        classes["estimate"], sum(f.predict()["estimate"] for f in kinds.values()) / 2
    )
    masses = count.log_density({"x": np.full(30, 2.0), "bursts": np.arange(30)})
    assert count.decide({"x": [2.0]}, loss="zero_one").decision[0] == masses.argmax()
    assert bf.compare(counts).index[0] == "negative_binomial"


@pytest.mark.parametrize(
    ("formula", "change", "message"),
    [
        ("log(y) ~ x", lambda t: t, "different responses"),
        ("y ~ x", lambda t: t.head(100), "120 and 100"),
        ("y ~ x", lambda t: t[::-1], "another order"),
        ("y ~ x", lambda t: t.assign(y=t.y + 1), "values of y differ"),
    ],
)
def test_fits_of_other_rows_or_responses_are_refused(fits, mixed, formula, change, message):
    others = {**fits, "other": flat(formula, change(mixed))}

    for call in (bf.compare, lambda given: bf.average(given, "equal")):
        with pytest.raises(bf.BayesfoundError, match=message):
            call(others)


def test_rows_that_differ_under_equal_responses_are_refused():
    table = pd.DataFrame({"a": [1, 4, 2, 3, 5, 3], "y": [0, 0, 0, 1, 1, 1]})
    fits = {i: bf.knn("y ~ a", table.drop(i), k=2) for i in (1, 2)}

    with pytest.raises(bf.BayesfoundError, match="different rows"):
        bf.average(fits, "equal")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "bma"}, "'stacking'"),
        ({"weights": {"wave": 1}}, "one for each"),
        ({"weights": {"wave": 1, "slope": -1}}, "at least 0"),
        ({"weights": "equal", "loss": "squared"}, "by stacking"),
        ({"loss": "zero_one"}, "is for classes"),
    ],
)
def test_bad_weights_are_refused(fits, options, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        bf.average(fits, **options)
