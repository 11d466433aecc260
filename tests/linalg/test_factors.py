"""The factor contract: every structure against dense algebra, alone, in a batch and in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bayesfound.linalg.arrowhead import Arrowhead
from bayesfound.linalg.block_diagonal import BlockDiagonal
from bayesfound.linalg.factor import solve
from bayesfound.linalg.pattern import Pattern
from bayesfound.linalg.wide import Wide

# The head's size, the tail's effects and levels, and the distances of levels that are linked.
STRUCTURES = {
    "dense": (6, 1, 0, ()),
    "diagonal": (0, 1, 7, ()),
    "diagonal with a border": (4, 1, 9, ()),
    "blocks with a border": (3, 3, 5, ()),
    "tridiagonal": (0, 1, 60, (1,)),
    "tridiagonal with a border": (3, 1, 55, (1,)),
    "block tridiagonal": (2, 2, 30, (1,)),
    "lattice": (2, 1, 900, (1, 30)),
}


def build(name, rng):
    """Return a function from a diagonal to a structured matrix, and the rest of it as an array."""
    head, effects, levels, distances = STRUCTURES[name]
    size = head + effects * levels
    level = np.append(np.full(head, -1), np.tile(rng.permutation(levels), effects))
    is_head, gaps = np.logical_or.outer(level < 0, level < 0), abs(np.subtract.outer(level, level))
    effect = np.append(np.full(head, -1), np.arange(effects).repeat(levels))
    is_link = np.isin(gaps, distances) & np.equal.outer(effect, effect) & ~is_head
    values = rng.uniform(-1, 1, (size, size))
    whole = (values + values.T) * (is_head | (gaps == 0) | is_link)
    whole += np.diag(1 + abs(whole).sum(axis=1))

    blocks = whole[head:, head:].reshape(effects, levels, effects, levels)
    tail = BlockDiagonal(np.einsum("igjg->ijg", blocks))
    gram = Arrowhead(whole[:head, :head], whole[:head, head:], tail)
    neighbours = np.argsort(~is_link, axis=1)[:, : 2 * len(distances)].T
    links = np.take_along_axis(whole * is_link, neighbours.T, axis=1).T
    pattern = Pattern.of(np.where(links != 0, neighbours, -1), effects, levels)

    def matrix(diagonal):
        return pattern.added(gram.plus_diagonal(diagonal), links + 0 * diagonal[..., None, :])

    return matrix, whole


def assert_factorises(factor, dense, xp=np):
    x = np.random.default_rng(1).normal(size=(3, len(dense)))
    root = np.array([factor.backward(xp.asarray(z)) for z in np.eye(len(dense))[:70]])

    np.testing.assert_allclose(factor.log_determinant, np.linalg.slogdet(dense)[1])
    np.testing.assert_allclose(root @ dense @ root.T, np.eye(len(root)), atol=1e-10)
    for each in x:
        np.testing.assert_allclose(solve(factor, xp.asarray(each)), np.linalg.solve(dense, each))
        np.testing.assert_allclose(factor.forward(xp.asarray(each))[:70], root @ each, atol=1e-12)


@pytest.mark.parametrize("name", STRUCTURES)
def test_a_factor_equals_the_dense_one(name):
    rng = np.random.default_rng(0)
    matrix, whole = build(name, rng)
    diagonal, x = rng.random(len(whole)), rng.normal(size=(2, len(whole)))
    dense, own = whole + np.diag(diagonal), matrix(diagonal)

    assert_factorises(own.factor(), dense)
    np.testing.assert_allclose(own.times(x), x @ dense)
    np.testing.assert_allclose(own.plus_diagonal(diagonal).diagonal(), np.diag(dense) + diagonal)
    np.testing.assert_allclose(own.plus(matrix(0 * diagonal)).diagonal(), np.diag(dense + whole))


@pytest.mark.parametrize("name", STRUCTURES)
def test_the_selected_inverse_equals_the_dense_one(name):
    matrix, whole = build(name, np.random.default_rng(0))
    covariance = matrix(np.zeros(len(whole))).factor().selected_inverse().scaled(2.0)
    expected, entries = 4 * np.linalg.inv(whole), np.nonzero(whole)

    np.testing.assert_allclose(covariance.at(*entries), expected[entries], atol=1e-14)
    np.testing.assert_allclose(covariance.variances, np.diag(expected))
    root = covariance.root_times(*np.hsplit(np.eye(len(whole)), [covariance.start]))
    np.testing.assert_allclose(root.T @ root, expected, atol=1e-14)


@pytest.mark.parametrize("count", [2, 30])
@pytest.mark.parametrize("name", STRUCTURES)
def test_a_batch_equals_its_members_and_survives_a_failure(name, count):
    rng = np.random.default_rng(0)
    matrix, whole = build(name, rng)
    diagonals, x = rng.random((count, len(whole))), rng.normal(size=len(whole))
    diagonals[0] = -1e6

    with np.errstate(invalid="ignore"):
        factor = matrix(diagonals).factor()

    assert np.isnan(factor.log_determinant[0])
    for i in {1, count - 1}:
        dense = whole + np.diag(diagonals[i])
        np.testing.assert_allclose(factor.log_determinant[i], np.linalg.slogdet(dense)[1])
        np.testing.assert_allclose(solve(factor, x)[i], np.linalg.solve(dense, x))


@pytest.mark.parametrize("name", ["dense", "blocks with a border", "block tridiagonal"])
def test_a_factor_in_jax_equals_the_dense_one(name):
    matrix, whole = build(name, np.random.default_rng(0))
    with jax.enable_x64(True):
        factor = jax.jit(lambda diagonal: matrix(diagonal).factor())(jnp.ones(len(whole)))
        x = jnp.arange(1.0, len(whole) + 1)
        solved, dense = jax.jit(solve)(factor, x), whole + np.eye(len(whole))

        np.testing.assert_allclose(solved, np.linalg.solve(dense, x))
        assert_factorises(jax.device_get(factor), dense)


def test_a_wide_factor_equals_the_dense_one():
    rng = np.random.default_rng(0)
    rows, ridge = rng.normal(size=(3, 8)), rng.uniform(0.5, 2, 8)
    with jax.enable_x64(True):
        assert_factorises(Wide(rows, ridge).factor(), rows.T @ rows + np.diag(ridge), jnp)
