"""Observations in a `Program` that broadcast, are masked or are subsampled."""

import arviz_stats
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

import bayesfound as bf

rng = np.random.default_rng(0)
X, NEW = rng.normal(size=30), np.array([-1.0, 0.5, 2.0])
Y, SEEN = 2 * X + rng.normal(0, 0.5, 30), np.arange(30) % 3 > 0


def slope_given(x, y):
    """The posterior mean and variance under a standard normal prior and noise of sd 0.5."""
    variance = 1 / (1 + x @ x / 0.25)
    return variance * (x @ y) / 0.25, variance


def line(x, y=None, seen=None):
    mean = numpyro.sample("slope", dist.Normal()) * x
    numpyro.sample("y", dist.Normal(mean, 0.5), obs=y, obs_mask=seen)


@pytest.fixture(scope="module", autouse=True)
def broadcasting():
    """JAX's own default, which the other tests turn off."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="module")
def mode():
    return bf.Program(line, X, Y).map()


def test_observations_that_would_broadcast_are_refused(mode, tmp_path):
    def plated(y):
        with numpyro.plate("row", 30):
            line(1.0, y)

    for call in [
        lambda: bf.Program(line, X, Y[:, None]),
        lambda: bf.Program(line, X[:, None], Y),
        lambda: bf.Program(plated, Y[:, None]),
        lambda: bf.Program(line, X, Y[:, None], SEEN),
        lambda: mode.log_density(X, Y[:, None]),
        lambda: mode.report(tmp_path / "report.html", {"x": X, "y": Y[:, None]}),
    ]:
        with pytest.raises(bf.BayesfoundError, match=r"\(30, 1\).*\(30, 30\)"):
            call()
    with pytest.raises(bf.BayesfoundError, match=r"\(29,\).*\(30,\)"):
        bf.Program(line, X, Y[1:])
    with pytest.raises(bf.BayesfoundError, match=r"\(30, 30\)"):
        bf.Program(numpyro.handlers.mask(line, SEEN[:, None]), X, Y)


@pytest.mark.long
def test_a_finished_run_that_broadcast_is_refused():
    mcmc = MCMC(NUTS(line), num_warmup=1, num_samples=1, progress_bar=False)
    mcmc.run(jax.random.key(0), X, Y[:, None])

    with pytest.raises(bf.BayesfoundError, match=r"\(30, 1\)"):
        bf.Program.from_mcmc(mcmc)


def test_a_distribution_may_serve_many_observations():
    for x, y in [(1.0, Y), (1.0, Y[:, None]), (NEW, Y.reshape(10, 3)), (X[None], Y), (X, 0.0)]:
        assert "observed" in repr(bf.Program(line, x, y))


@pytest.fixture(scope="module")
def gappy():
    return bf.Program(line, X, np.where(SEEN, Y, np.nan), SEEN).map()


def test_a_masked_program_predicts_new_rows(gappy):
    mean, variance = slope_given(X[SEEN], Y[SEEN])

    for x, arguments in [(X, ()), (NEW, (NEW,)), (-X, (-X, Y, SEEN)), (NEW, (NEW, NEW, NEW > 0))]:
        found = gappy.predict(*arguments)
        np.testing.assert_allclose(found["estimate"], mean * x, atol=0.04)
        np.testing.assert_allclose(found["sd"], np.sqrt(0.25 + variance * x**2), rtol=0.06)
    assert gappy.predict_draws(NEW).shape[2:] == (3,)
    filled = gappy.predict(-X, Y, SEEN, site="y")["estimate"]
    np.testing.assert_allclose(filled, np.where(SEEN, Y, -mean * X), atol=0.04)


def test_masked_rows_have_no_score(gappy):
    mean, variance = slope_given(X[SEEN], Y[SEEN])
    exact = stats.norm.logpdf(0.9 * 2 * NEW, mean * NEW, np.sqrt(0.25 + variance * NEW**2))

    found, tree = gappy.log_density(NEW, 0.9 * 2 * NEW, NEW > 0), gappy.to_arviz()

    np.testing.assert_allclose(found, np.where(NEW > 0, exact, np.nan), atol=0.01)
    observed = tree["observed_data"]["y_observed"]
    np.testing.assert_array_equal(observed, Y[SEEN])
    np.testing.assert_array_equal(observed["y_observed_row"], np.flatnonzero(SEEN))
    theirs = arviz_stats.loo(tree, reff=1.0)
    assert theirs.n_data_points == gappy.loo().n_data_points == SEEN.sum()
    assert theirs.elpd == pytest.approx(gappy.loo().elpd, abs=0.01)


def test_missing_counts_are_left_out():
    def counts(y):
        rate = numpyro.sample("rate", dist.Exponential(1.0))
        with numpyro.plate("row", len(y)):
            numpyro.sample("y", dist.Poisson(rate), obs=y, obs_mask=y >= 0)

    found = bf.Program(counts, np.array([3, -1, 5, 0, -1])).map()

    assert found.values["rate"] == pytest.approx(8 / 4)


@pytest.mark.long
def test_a_missing_covariate_is_imputed_only_for_its_own_rows():
    def imputing(x, seen, y=None):
        with numpyro.plate("row", len(x)):
            filled = numpyro.sample("x", dist.Normal(), obs=x, obs_mask=seen)
            numpyro.sample("y", dist.Normal(2 * filled, 0.5), obs=y)

    found = bf.Program(imputing, np.where(SEEN, X, 0), SEEN, Y).map()

    own = found.predict(np.where(SEEN, X, 0), SEEN, site="x")
    np.testing.assert_allclose(own["estimate"], np.where(SEEN, X, 8 * Y / 17), atol=1e-6)
    for x, seen in [(NEW, NEW > 0), (-X, SEEN)]:
        new = found.predict(x, seen, site="y")
        np.testing.assert_allclose(new["sd"], np.where(seen, 0.5, 4.25**0.5), rtol=0.06)


def batched(x, y=None):
    slope = numpyro.sample("slope", dist.Normal())
    with numpyro.plate("row", len(x), subsample_size=5) as rows:
        own = None if y is None else numpyro.subsample(y, event_dim=0)
        numpyro.sample("y", dist.Normal(slope * jax.numpy.asarray(x)[rows], 0.5), obs=own)


def test_a_subsampled_plate_gets_all_of_its_rows(mode):
    found = bf.Program(batched, X, Y).map()

    assert found.values["slope"] == pytest.approx(slope_given(X, Y)[0])
    np.testing.assert_allclose(found.log_density(), mode.log_density())
    np.testing.assert_allclose(
        found.predict(NEW)["estimate"], found.values["slope"] * NEW, atol=0.04
    )


def test_a_batch_that_stands_for_rows_that_were_not_given_is_refused():
    def one_batch(x):
        slope = numpyro.sample("slope", dist.Normal())
        with numpyro.plate("row", 30, subsample_size=5):
            numpyro.sample("y", dist.Normal(slope * x, 0.5), obs=Y[:5])

    for x in (X[:5], 1.0):
        with pytest.raises(bf.BayesfoundError, match="remove subsample_size"):
            bf.Program(one_batch, x)


def test_a_score_does_not_leave_out_a_part_of_each_rows_density():
    def truncated(y):
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("y", dist.Normal(mean), obs=y)
        with numpyro.plate("row", 30):
            numpyro.factor("cut", -jax.scipy.special.log_ndtr(mean))

    found = bf.Program(truncated, np.abs(Y)).map()

    for score in (found.loo, found.log_density):
        with pytest.raises(bf.BayesfoundError, match="'cut' has a term for each"):
            score()
