"""te() and ti() against a dense construction from SciPy's splines."""

import numpy as np
import pytest
from helpers import flat
from scipy import linalg
from scipy.interpolate import CubicSpline

import bayesfound as bf


def margin(values, k, period=None, centred=False):
    """Return the splines that are 1 at one knot, at the values, and their penalty matrix."""
    knots = np.quantile(np.unique([*values, *(period or ())]), np.linspace(0, 1, k))
    at_knots = np.eye(k - 1)[np.arange(k) % (k - 1)] if period else np.eye(k)
    splines = CubicSpline(knots, at_knots, bc_type="periodic" if period else "natural")
    nodes, weights = np.polynomial.legendre.leggauss(2)
    points = (knots[:-1, None] + np.diff(knots)[:, None] * (nodes + 1) / 2).ravel()
    root = splines(points, 2) * np.sqrt(np.outer(np.diff(knots), weights / 2)).reshape(-1, 1)
    columns = splines(values)
    kept = linalg.null_space(columns.mean(axis=0)[None]) if centred else np.eye(columns.shape[1])
    return columns @ kept, kept.T @ root.T @ root @ kept


@pytest.mark.parametrize("lam", [(0.3, 0.002), (0, 0.01), (0, 0)])
@pytest.mark.parametrize("period", [None, (0, 1)])
@pytest.mark.parametrize("function", ["te", "ti"])
def test_a_given_lam_minimises_the_penalised_sum(mixed, function, period, lam):
    (a, first), (b, second) = (
        margin(mixed[name], k, own, function == "ti")
        for name, k, own in [("x", 4, None), ("z", 5, period)]
    )
    columns = np.column_stack([np.ones(len(a)), np.einsum("ni,nj->nij", a, b).reshape(len(a), -1)])
    penalty = lam[0] * np.kron(first, np.eye(len(second))) + lam[1] * np.kron(
        np.eye(len(first)), second
    )
    hat = (
        columns
        @ np.linalg.pinv(columns.T @ columns + linalg.block_diag(0, penalty), 1e-12)
        @ columns.T
    )

    fit = flat(f"y ~ {function}(x, z, k=(4, 5), lam={lam}, period=[None, {period}])", mixed)

    np.testing.assert_allclose(fit.predict().estimate, hat @ mixed.y, atol=1e-7)
    assert fit.edf.sum() == pytest.approx(np.trace(hat))


def test_learned_lams_repeat_the_fit_and_units_do_not_matter(responses):
    fit = flat("y ~ te(x, z, k=5)", responses)

    assert list(fit.lam.index) == ["te(x, z)[x]", "te(x, z)[z]"]
    again = flat(f"y ~ te(x, z, k=5, lam={tuple(fit.lam)})", responses)
    np.testing.assert_allclose(again.predict().estimate, fit.predict().estimate, atol=1e-6)
    rescaled = responses.assign(x=1e6 + 1e4 * responses.x, z=responses.z / 1000)
    first, second = (bf.Model("y ~ te(x, z)", d).map().predict() for d in (responses, rescaled))
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_an_interaction_beside_its_main_effects_finds_only_what_they_lack():
    x, z, noise = np.random.default_rng(0).random((3, 600))
    additive = np.sin(5 * x) + np.cos(2 * np.pi * z) + 0.2 * noise
    formula = "y ~ s(x) + s(z, period=(0, 1)) + ti(x, z, period=[None, (0, 1)])"

    without, within = (
        bf.Model(formula, {"x": x, "z": z, "y": y}).map()
        for y in (additive, additive + x * np.sin(2 * np.pi * z))
    )

    assert without.edf["ti(x, z)"] < 6 < within.edf["ti(x, z)"]
    ends = within.predict({"x": 0.3, "z": [0, 1, 2]}).estimate
    np.testing.assert_allclose(ends, ends[0])
    assert within.plot("ti(x, z)").axes[0].get_ylabel() == "z"
