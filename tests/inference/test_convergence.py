import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import signal

from bayesfound.inference.convergence import convergence


@pytest.mark.parametrize("shape", [(4, 1000), (2, 101), (3, 12)])
@pytest.mark.parametrize("memory", [-0.6, 0.0, 0.9, 0.999])
def test_diagnostics_are_arvizs(shape, memory):
    series = signal.lfilter([1], [1, -memory], np.random.default_rng(0).normal(size=(6, *shape)))
    series[1] = np.repeat(series[1], 3, axis=1)[:, : shape[1]]  # Ties, as from rejections.
    series[2, 0] += 2
    series[3, 0] *= 5

    bulk, tail, r_hat = convergence(series)

    np.testing.assert_allclose(bulk, array_stats.ess(series, method="bulk"))
    np.testing.assert_allclose(tail, array_stats.ess(series, method="tail", prob=(0.05, 0.95)))
    np.testing.assert_allclose(r_hat, array_stats.rhat(series))


def test_constant_and_missing_series_have_none():
    assert np.isnan(convergence(np.stack([np.ones((4, 50)), np.full((4, 50), np.nan)]))).all()
