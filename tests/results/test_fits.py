"""What a fit offers: predictions, scores, ArviZ output and plots."""

import pickle
import tracemalloc

import arviz_plots
import arviz_stats
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import bayesfound as bf
from bayesfound.base.runtime import compiled

FORMULA = "y ~ x + f + s(z, k=8) + ridge(a, b) + offset(b)"
KINDS = ["mean", "link", "observation"]


@pytest.fixture(scope="module")
def model(mixed):
    return bf.Model(FORMULA, mixed, var_weights="w")


@pytest.fixture(scope="module")
def posterior(model):
    return model.sample(seed=0)


@pytest.fixture(scope="module", params=["map", "posterior"])
def fit(request, model, posterior):
    return model.map() if request.param == "map" else posterior


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def test_compiled_code_is_kept_for_only_a_few_shapes():
    traced = []
    double = compiled(lambda x: traced.append(len(x)) or 2 * x, kept=2)

    for size in (1, 2, 1, 3, 1, 2):
        np.testing.assert_array_equal(double(np.ones(size)), np.full(size, 2))

    assert traced == [1, 2, 3, 2]


def test_names_and_order(fit):
    coefficients = ["Intercept", "x", "f[T.v]", "f[T.w]", "a", "b"]

    assert list(fit.coef.index) == coefficients
    assert list(fit.summary().index) == [*coefficients, "sigma", "tau[s(z)]", "tau[ridge(a, b)]"]
    np.testing.assert_allclose(fit.summary().estimate[coefficients], fit.coef)
    assert list(fit.edf.index) == ["Intercept", "x", "f", "s(z)", "ridge(a, b)"]
    assert list(fit.lam.index) == ["s(z)", "ridge(a, b)"]
    assert all(text in repr(fit) for text in (FORMULA, "120 rows", "Total edf", "f[T.v]"))


def test_edf_is_the_trace_of_the_hat_matrix(wave):
    def fitted(y):
        return bf.Model("y ~ s(x, k=8, lam=0.01)", wave.assign(y=y), priors="flat").map()

    trace = sum(fitted(unit).predict().estimate[i] for i, unit in enumerate(np.eye(40)))
    assert fitted(wave.y).edf.sum() == pytest.approx(trace)


@pytest.mark.parametrize("kind", KINDS)
def test_a_rows_result_is_its_own_and_repeats(fit, mixed, kind):
    new = mixed.head(40).assign(x=mixed.x.mask(mixed.index == 2)).set_axis(range(140, 100, -1))
    together, draws = fit.predict(new, kind=kind), fit.predict_draws(new, kind=kind)

    assert together.index.equals(new.index)
    assert together.equals(fit.predict(new, kind=kind))
    assert together.iloc[2].isna().all()
    assert draws.dims == ("chain", "draw", "row")
    np.testing.assert_allclose(
        fit.predict(new.iloc[[33]], kind=kind), together.iloc[[33]], rtol=1e-10
    )
    np.testing.assert_allclose(
        fit.predict_draws(new.iloc[[33]], kind=kind), draws[..., [33]], rtol=1e-10
    )
    assert fit.predict(new.head(0), kind=kind).shape == (0, 4)


@pytest.mark.parametrize("kind", KINDS)
def test_predict_summarises_the_draws(fit, mixed, kind):
    predicted = fit.predict(mixed.head(5), kind=kind, prob=0.8)
    draws = fit.predict_draws(mixed.head(5), kind=kind).to_numpy().reshape(-1, 5)
    summary = np.transpose(
        [draws.mean(0), draws.std(0, ddof=1), *np.quantile(draws, [0.1, 0.9], 0)]
    )

    is_exact = isinstance(fit, bf.Posterior) and kind != "observation"
    assert (
        abs(predicted - summary).max(axis=1) < (1e-9 if is_exact else 0.12) * predicted.sd
    ).all()


def test_identical_rows_get_independent_noise(posterior, mixed):
    twins = mixed.iloc[[0, 0]]
    noise = posterior.predict_draws(twins, kind="observation") - posterior.predict_draws(twins)

    assert abs(np.corrcoef(noise.to_numpy().reshape(-1, 2).T)[0, 1]) < 0.06
    other = posterior.predict_draws(twins, kind="observation", seed=1)
    assert not other.equals(posterior.predict_draws(twins, kind="observation"))


def test_intervals_and_densities_are_the_mixtures(posterior, mixed):
    new = mixed.head(20)
    means = posterior.predict_draws(new).to_numpy().reshape(-1, 20)
    parts = stats.norm(means, posterior.samples()["sigma"][:, None] / np.sqrt(new.w.to_numpy()))
    predicted = posterior.predict(new, kind="observation", prob=0.99)

    np.testing.assert_allclose(parts.cdf(predicted.lower).mean(0), 0.005, rtol=1e-4)
    np.testing.assert_allclose(parts.sf(predicted.upper).mean(0), 0.005, rtol=1e-4)
    expected = special.logsumexp(parts.logpdf(new.y), axis=0) - np.log(4000)
    np.testing.assert_allclose(posterior.log_density(new), expected)


def test_the_design_times_the_coefficients_is_the_predictor(model, posterior, mixed):
    means = posterior.to_arviz().posterior.mean(["chain", "draw"])
    coefficients = pd.concat([means["coef"].to_series(), means["basis"].to_series()])

    np.testing.assert_allclose(
        model.design() @ coefficients + mixed.b, posterior.predict().estimate
    )


def test_exclude_needs_no_column(fit, mixed):
    rest = ["s(z, k=8)", "ridge", "offset(b)", "f"]
    x = np.array([0.0, 2.0])

    np.testing.assert_allclose(
        fit.predict({"x": x}, exclude=rest).estimate, fit.coef.iloc[0] + fit.coef.x * x
    )
    alone = fit.predict({"x": x}, exclude=[*rest, "Intercept"]).estimate
    np.testing.assert_allclose(alone, fit.coef.x * x, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "median"}, "kind="),
        ({"prob": 95}, "prob must"),
        ({"exclude": "s(q)"}, "exclude names"),
    ],
)
def test_bad_options_are_refused(fit, options, message):
    with pytest.raises(bf.BayesfoundError, match=message):
        fit.predict(**options)


def test_only_a_new_observation_needs_its_variance_weight(fit, mixed):
    with pytest.raises(bf.BayesfoundError, match="no column 'w' of variance weights"):
        fit.predict(mixed.drop(columns="w"), kind="observation")

    np.testing.assert_allclose(fit.predict(mixed.drop(columns="w")), fit.predict(mixed))


def test_arviz_reads_the_tree(posterior, mixed):
    tree = posterior.to_arviz()
    theirs, ours = arviz_stats.summary(tree, round_to="none"), posterior.summary()

    groups = {
        "posterior",
        "sample_stats",
        "observed_data",
        "log_likelihood",
        "posterior_predictive",
        "log_prior",
    }
    assert set(tree.children) == groups
    np.testing.assert_array_equal(tree.observed_data["y"], mixed.y)
    for name, their_name in (("x", "coef[x]"), ("sigma", "sigma"), ("tau[s(z)]", "tau[s(z)]")):
        expected = theirs.loc[their_name, ["mean", "ess_bulk", "r_hat"]].astype(float)
        np.testing.assert_allclose(
            ours.loc[name, ["estimate", "ess_bulk", "r_hat"]], expected, rtol=1e-3
        )
    assert arviz_plots.plot_trace(tree, var_names=["sigma"], backend="matplotlib") is not None
    assert arviz_plots.plot_ppc_dist(tree, backend="matplotlib") is not None


def test_loo_is_arvizs(posterior):
    ours, theirs = posterior.loo(), arviz_stats.loo(posterior.to_arviz(), pointwise=True)

    assert type(ours) is type(theirs)
    np.testing.assert_allclose(ours.elpd_i, theirs.elpd_i)
    np.testing.assert_allclose(ours.pareto_k, theirs.pareto_k, atol=1e-8)
    assert (ours.elpd, ours.p) == pytest.approx((theirs.elpd, theirs.p))
    assert ours.se == pytest.approx(theirs.se, rel=0.01)


def test_loo_matches_the_closed_form_and_counts_repeated_rows(mixed):
    model = bf.Model(
        "y ~ x + f", mixed, priors={"sigma": "jeffreys", "*": "flat"}, freq_weights="count"
    )
    posterior = model.sample(seed=0)

    np.testing.assert_allclose(posterior.loo().elpd_i, model.map().loo().elpd_i, atol=0.05)
    assert posterior.to_arviz().log_likelihood.sizes["row"] == mixed["count"].sum()


def test_loo_warns_of_an_influential_row(line):
    posterior = bf.Model("y ~ x", line.assign(y=[1.1, 2.9, 5.0, 7.1, 30])).sample(seed=0)

    with pytest.warns(bf.BayesfoundWarning, match="Pareto k"):
        assert posterior.loo().warning


def test_large_data_is_computed_only_where_it_is_read():
    x, noise = np.random.default_rng(0).normal(size=(2, 200_000))
    posterior = bf.Model("y ~ x", {"x": x, "y": x + noise}).sample(seed=0)
    rows = [199_999, 5, 70_000]

    tracemalloc.start()
    tree = posterior.to_arviz()
    part = tree.log_likelihood["y"].isel(row=rows, chain=1).to_numpy()
    replicates = tree.posterior_predictive["y"].isel(row=rows).to_numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 100e6
    means = posterior.predict_draws({"x": x[rows]})[1]
    sigma = posterior.samples(group_by_chain=True)["sigma"][1, :, None]
    np.testing.assert_allclose(part, stats.norm.logpdf((x + noise)[rows], means, sigma))
    np.testing.assert_allclose(
        replicates, posterior.predict_draws({"x": x[rows]}, kind="observation")
    )
    with pytest.raises(bf.BayesfoundError, match="Select a part"):
        tree.log_likelihood["y"].to_numpy()
    with pytest.raises(bf.BayesfoundError, match="fewer rows"):
        posterior.predict_draws()


def test_plot_draws_each_terms_contribution(fit):
    figure = fit.plot()

    assert [axes.get_title() for axes in figure.axes] == ["x", "f", "s(z)", "ridge(a, b)"]
    z, curve = figure.axes[2].lines[0].get_data()
    expected = fit.predict({"z": z}, exclude=["Intercept", "x", "f", "ridge", "offset(b)"])
    np.testing.assert_allclose(curve, expected.estimate, atol=1e-10)
    band = figure.axes[2].collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == pytest.approx((expected.lower.min(), expected.upper.max()))


def test_plot_handles_dates_levels_and_odd_names(mixed):
    data = mixed.assign(day=pd.date_range("2024-01-01", periods=120), **{r"$\bad$": mixed.x})
    figure = bf.Model(r"y ~ g * a + flag + s(day, by=g, k=5) + `$\bad$`", data).map().plot()

    figure.canvas.draw()
    legend = next(axes.get_legend() for axes in figure.axes if axes.get_title() == "s(day):g")
    assert [text.get_text() for text in legend.get_texts()] == ["no", "yes"]


def test_a_fit_can_be_sent_to_another_process(fit, mixed):
    assert pickle.loads(pickle.dumps(fit)).predict(mixed).equals(fit.predict(mixed))
