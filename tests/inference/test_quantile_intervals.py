"""A quantile's intervals cover it, whatever the noise's real distribution."""

import numpy as np
import pytest
from scipy import stats

import bayesfound as bf


def simulated(seed, is_growing, rows=300):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 2, rows)
    return {"x": x, "y": rng.normal(x, 0.3 + x if is_growing else 1)}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*(cannot be trusted|mixed badly)")
@pytest.mark.parametrize("is_growing", [False, True], ids=["constant", "growing"])
@pytest.mark.parametrize("q", [0.5, 0.9, 0.95])
def test_intervals_cover_over_200_simulations(q, is_growing):
    truth, covered = 1 + is_growing * stats.norm.ppf(q), 0
    for seed in range(200):
        model = bf.Model("y ~ x", simulated(seed, is_growing), family=bf.Quantile(q))
        slope = model.sample(seed=seed).summary().loc["x"]
        covered += slope.lower < truth < slope.upper

    print(f"q = {q}, growing noise {is_growing}: {covered} of 200")
    assert 180 <= covered <= 196


@pytest.mark.parametrize("noise", [stats.norm, stats.t(2)], ids=["normal", "heavy"])
def test_sds_are_those_of_quantile_regression(noise):
    """Koenker's sandwich, with the true density. The working likelihood's own are far from it."""
    rng, q = np.random.default_rng(0), 0.9
    x = rng.uniform(0, 2, 6000)
    y, columns = (
        x + (0.3 + x) * noise.rvs(size=len(x), random_state=rng),
        np.vander(x, 2, increasing=True),
    )
    bread = np.linalg.inv(columns.T * noise.pdf(noise.ppf(q)) / (0.3 + x) @ columns)
    expected = np.sqrt(q * (1 - q) * np.diag(bread @ columns.T @ columns @ bread))

    posterior = bf.Model("y ~ x", {"x": x, "y": y}, family=bf.Quantile(q)).sample(500, seed=0)

    np.testing.assert_allclose(posterior.summary().sd[:2], expected, rtol=0.2)


def test_noise_that_grows_toward_both_ends_widens_the_slopes_interval():
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    y = rng.normal(x, spread := 0.3 + abs(x))
    expected = 0.5 * np.sqrt(x @ x) / (stats.norm.pdf(0) / spread @ x**2)

    posterior = bf.Model("y ~ x", {"x": x, "y": y}, family=bf.Quantile(0.5)).sample(500, seed=0)

    assert posterior.summary().sd["x"] == pytest.approx(expected, rel=0.12)


def test_the_adjustment_moves_no_estimate_and_no_score(tmp_path):
    adjusted, plain = (
        bf.Model("y ~ x", simulated(0, True), family=bf.Quantile(0.9, sandwich=each)).sample(seed=0)
        for each in (True, False)
    )
    adjusted.save(tmp_path / "fit.nc")

    for fit in (adjusted, bf.load(tmp_path / "fit.nc")):
        np.testing.assert_allclose(fit.coef, plain.coef)
        assert fit.summary().sd["x"] > 1.4 * plain.summary().sd["x"]
        assert fit.loo().elpd == pytest.approx(plain.loo().elpd)
        assert fit.log_evidence() == pytest.approx(plain.log_evidence())


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:.*(cannot be trusted|mixed badly)")
def test_the_band_of_a_curve_in_groups_covers():
    covered = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x, g = rng.uniform(0, 2, 600), np.arange(600) % 20
        truth = np.sin(3 * x) + rng.normal(0, 0.5, 20)[g]
        table = {"x": x, "g": g, "y": rng.normal(truth, 0.3 + x / 2)}
        truth += stats.norm.ppf(0.9) * (0.3 + x / 2)
        band = bf.Model("y ~ s(x) + (1|g)", table, family=bf.Quantile(0.9)).sample(seed=0).predict()
        covered.append(np.mean((band.lower < truth) & (truth < band.upper)))

    print(np.mean(covered))
    assert 0.9 < np.mean(covered) < 0.99
