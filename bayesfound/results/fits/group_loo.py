"""Leaving out whole groups.

Effects u that only a group's own rows inform would make its importance weights useless, so they
are integrated out: p(y | rest of a draw) = E_q[p(y | u)·p(u)/q(u)], where q is u's conditional
under a quadratic log likelihood. That is exact for Gaussian noise. Otherwise the ratio is averaged
over the draw's own u and a few from q, whose reciprocal still has the right posterior mean.
"""

import numpy as np
import pandas as pd
from scipy import sparse

from bayesfound.base.arrays import Array
from bayesfound.base.runtime import computing, in_parallel, slices
from bayesfound.inference.summaries import log_mean_exp
from bayesfound.results.fits.psis import scored, smooth_weights
from bayesfound.results.fits.residuals import row_facts
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.rows import RowBlock, Rows

_FRESH_DRAWS = 3
_EXPANSION_DRAWS = 32  # The quadratic log likelihood is a mean over these.
_BLOCK_VALUES, _FEWEST_BLOCK_ROWS = 2**20, 16


def left_out_groups(mixture: Mixture, codes: Array, efficiency: float) -> Array:
    """Return for each group (held-out score, fitted score, Pareto k)."""
    model = mixture.model
    rows, counts = Rows(model, model.rows), model.response.counts(model.rows)
    centre = mixture.thinned(_EXPANSION_DRAWS)
    if model.family.is_quadratic:  # Its expansion is exact, at the median σ that `_Group` assumes.
        noise = np.sqrt(np.median(model.dispersion(mixture.hyperparameters.T)))
        centre.hyperparameters[:, 0] = noise
        if not model.nonlinear:
            centre.latent[:] = mixture.latent.mean(axis=0)
    facts = row_facts(centre, rows, is_fitted=True)
    expansion = counts * np.stack([facts.slopes, facts.information])
    levels = [term.term.independent_sets(model.rows) for term in model.indexed]
    is_own = [pd.Series(codes).groupby(own).transform("nunique").to_numpy() == 1 for own in levels]
    members = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])

    def run(group: int) -> Array:
        positions = members[group]
        owned = [
            np.unique(own[positions][ok[positions]]) for own, ok in zip(levels, is_own, strict=True)
        ]
        values, fitted = _Group(mixture, positions, owned, expansion[..., positions]).densities(
            group
        )
        log_weights, pareto_k = smooth_weights(values[None], efficiency)
        held_out, _ = scored(values[None], log_weights)
        return np.hstack([held_out, log_mean_exp(fitted[None]), pareto_k])

    with computing(model.latent.width):
        return np.array(list(in_parallel(run, range(len(members)), "Leaving out groups")))


class _Group:
    """`owned` has, for each indexed term, the independent sets that no other group's rows have."""

    def __init__(
        self, mixture: Mixture, positions: Array, owned: list[Array], expansion: Array
    ) -> None:
        model, self._mixture, self._expansion = mixture.model, mixture, expansion
        self._table, self._positions = model.rows.take(positions), positions
        pairs = zip(model.indexed, owned, strict=True)
        self._terms = [(each, *each.term.within(own)) for each, own in pairs if len(own)]
        places = [each.latent.start + own for each, own, _ in self._terms]
        self._places = np.concatenate([np.zeros(0, int), *places])

    def densities(self, group: int) -> tuple[Array, Array]:
        """Return its log likelihood in each draw, with its own effects integrated and as drawn."""
        mixture, size = self._mixture, len(self._places)
        fitted, curvature = np.zeros(len(mixture)), np.zeros((size, size))
        slope = np.zeros((size, len(mixture)))
        for part, block, effects in (blocks := self._blocks()):
            predictors = mixture.predictors(block)
            fitted += self._total(block, predictors)
            score, weight = (values[:, part].reshape(-1, 1) for values in self._expansion)
            gaps = predictors.reshape(len(weight), -1)
            slope += effects.T @ (score - weight * (gaps - gaps.mean(axis=1, keepdims=True)))
            curvature += (effects.T @ effects.multiply(weight)).toarray()
        if not size:
            return fitted, fitted

        model, drawn = mixture.model, mixture.latent[:, self._places]
        count, rng = _FRESH_DRAWS, np.random.default_rng([mixture.seed, group])
        pull, gain = np.transpose(slope) + drawn @ curvature, np.ones(len(mixture))
        if model.family.noise_power:
            dispersion = model.dispersion(mixture.hyperparameters.T)
            gain = np.median(dispersion) / dispersion
        count *= not model.family.is_quadratic
        noise = rng.standard_normal((len(mixture), size, count))
        fresh, ratios = np.empty_like(noise), np.empty((len(mixture), 1 + count))
        for part in slices(len(mixture), max(1, _BLOCK_VALUES // size**2)):
            fresh[part], ratios[part] = _conditional(
                self._root(mixture.hyperparameters[part]),
                gain[part, None, None] * curvature,
                gain[part, None] * pull[part],
                drawn[part],
                noise[part],
            )
        ratios[:, 0] += fitted
        for _, block, effects in blocks if count else ():
            predictors = mixture.predictors(block)
            for j in range(count):
                moved = (effects @ (fresh[..., j] - drawn).T).reshape(predictors.shape)
                ratios[:, 1 + j] += self._total(block, predictors + moved)
        return log_mean_exp(np.nan_to_num(ratios, nan=-np.inf)), fitted

    def _blocks(self) -> list[tuple[slice, RowBlock, sparse.csr_array]]:
        model, found = self._mixture.model, []
        for part in slices(
            len(self._table), max(_FEWEST_BLOCK_ROWS, _BLOCK_VALUES // len(self._mixture))
        ):
            table = self._table.take(part)
            block = RowBlock.of(model, table, self._positions[part], frozenset(), "fitted")
            found.append((part, block, block.columns.effects(model.latent.size)[:, self._places]))
        return found

    def _total(self, block: RowBlock, predictors: Array) -> Array:
        response = self._mixture.model.response
        powers = response.counts(block.table) * response.powers(block.table)
        return powers @ self._mixture.log_likelihood(block, predictors=predictors)

    def _root(self, hyperparameters: Array) -> Array:
        root, start = np.zeros((len(hyperparameters), *[len(self._places)] * 2)), 0
        for each, places, prior in self._terms:
            span = slice(start, start := start + len(places))
            root[:, span, span] = prior.colour(
                each.own(hyperparameters)[:, None], np.eye(len(places))
            ).mT
        return root


def _conditional(
    root: Array, curvature: Array, pull: Array, drawn: Array, noise: Array
) -> tuple[Array, Array]:
    """For q ∝ N(u; 0, RRᵀ)·exp(pull·u − ½uᵀ·curvature·u), return draws of u and log p(u)/q(u).

    The ratios are for `drawn` and then each new draw. R may be singular.
    """
    turned = root.swapaxes(1, 2)
    factor = np.linalg.cholesky(np.eye(root.shape[1]) + turned @ curvature @ root)
    centre = np.linalg.solve(factor, turned @ pull[..., None])
    fresh = root @ np.linalg.solve(factor.swapaxes(1, 2), centre + noise) if noise.size else noise
    total = np.square(centre).sum(axis=1) / 2 - np.log(np.einsum("dii->di", factor)).sum(1)[:, None]
    every = np.concatenate([drawn[..., None], fresh], axis=2)
    return fresh, total - (every * (pull[..., None] - curvature @ every / 2)).sum(axis=1)
