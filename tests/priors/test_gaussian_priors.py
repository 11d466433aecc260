"""The Gaussian prior contract: each one against its covariance, written out from the definition."""

import jax
import numpy as np
import pytest
from scipy import linalg

from bayesfound.priors.diagonal import DiagonalPrior
from bayesfound.priors.hyperparameters import Supports
from bayesfound.priors.joint import JointPrior, Placed
from bayesfound.priors.kronecker import KroneckerPrior
from bayesfound.priors.scalar import CORRELATION, POSITIVE
from bayesfound.terms.ar1 import AutoregressivePrior, Lags

WEIGHTS = np.array([[1.0, 2.0, 0.0, 4.0], [0.0, 1.0, 3.0, 0.5]])
TIMES = np.array([1, 2, 4, 7, 8]), np.array([3, 5, 6])


def correlated(values):
    *sds, r21, r31, partial = values
    r32 = r21 * r31 + partial * np.sqrt((1 - r21**2) * (1 - r31**2))
    matrix = np.array([[1, r21, r31], [r21, 1, r32], [r31, r32, 1]])
    return np.kron(matrix * np.outer(sds, sds), np.eye(4))


def serial(values):
    blocks = (values[1] ** abs(np.subtract.outer(times, times)) for times in TIMES)
    return values[0] ** 2 * linalg.block_diag(*blocks)


GAPS = np.concatenate([np.diff(times, prepend=times[0]) for times in TIMES])
SERIES = AutoregressivePrior(Lags(np.maximum(GAPS, 1.0), GAPS % 2 == 1, GAPS > 0), 1.0)
CASES = {
    "diagonal": (DiagonalPrior(WEIGHTS), [0.5, 2.0], lambda v: np.diag(1 / (v**-2.0 @ WEIGHTS))),
    "independent effects": (
        KroneckerPrior(np.eye(2), 3, False),
        [0.5, 2.0],
        lambda v: np.diag(v.repeat(3) ** 2),
    ),
    "correlated effects": (
        KroneckerPrior(np.eye(3), 4, True),
        [0.5, 2.0, 1.3, 0.6, -0.3, 0.8],
        correlated,
    ),
    "autoregression": (SERIES, [1.7, 0.8], serial),
    "alternating autoregression": (SERIES, [1.7, -0.6], serial),
}


@pytest.fixture(params=CASES)
def case(request):
    prior, values, covariance = CASES[request.param]
    return prior, np.array(values), covariance


def test_the_precision_is_the_covariances_inverse(case):
    prior, values, covariance = case
    diagonal, links, log_determinant = prior.precision(values)
    matrix = np.diag(diagonal)
    for columns, own in zip(prior.neighbours, links, strict=True):
        matrix[np.arange(len(matrix)), columns] += own

    np.testing.assert_allclose(matrix, np.linalg.inv(covariance(values)), atol=1e-11)
    assert log_determinant == pytest.approx(-np.linalg.slogdet(covariance(values))[1])


def test_colouring_is_the_cholesky_factor(case):
    prior, values, covariance = case
    root = np.linalg.cholesky(covariance(values))
    identity = np.eye(len(root))

    np.testing.assert_allclose(prior.colour(values, identity), root.T, atol=1e-12)
    np.testing.assert_allclose(prior.whiten(values, root.T), identity, atol=1e-12)
    np.testing.assert_allclose(prior.conditional_sds(values), np.diag(root))


def test_the_penalties_are_the_precision_without_correlation(case):
    prior, values, covariance = case
    count = len(prior.penalties)
    values[count:] = 0

    expected = 1 / np.diag(covariance(values))
    np.testing.assert_allclose(values[:count] ** -2 @ prior.penalties, expected)


def test_a_batch_and_jax_give_the_same(case):
    prior, values, _ = case
    normals = np.cos(np.arange(np.prod(prior.shape)))

    def everything(prior, values):
        return *prior.precision(values), prior.colour(values, normals), prior.shown(values)

    with jax.enable_x64(True):
        traced = jax.jit(everything)(prior, values)
    batched = everything(prior, np.array([values / 2, values]))
    for alone, *others in zip(everything(prior, values), traced, batched, strict=True):
        np.testing.assert_allclose(others[0], alone)
        np.testing.assert_allclose(others[1][1], alone)


def test_the_slopes_are_those_of_the_density(case):
    prior, values, covariance = case
    count, size = prior.penalties.shape
    supports = Supports.of([POSITIVE] * count + [CORRELATION] * (len(values) - count))
    placed = [Placed(prior, 0, tuple(range(len(values))))] * bool(len(prior.neighbours))
    weights = np.pad(prior.penalties, [(0, len(values) - count), (0, 0)])
    joint = JointPrior.of(weights, supports, placed, (1, 0))
    free, x = supports.unconstrained(values), np.cos(np.arange(size))

    def density(at):
        matrix = covariance(supports.constrained(at))
        return -(x @ np.linalg.solve(matrix, x) + np.linalg.slogdet(matrix)[1]) / 2

    expected = [(density(free + h) - density(free - h)) / 2e-6 for h in 1e-6 * np.eye(len(free))]
    traces, ranks = joint.slopes(free, joint.products(x, x))
    np.testing.assert_allclose(traces - ranks, expected, rtol=1e-6)
    np.testing.assert_allclose(covariance(values) @ joint.at(free).times(x), x)
