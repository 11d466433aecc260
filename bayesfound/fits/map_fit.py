"""The fit at the posterior's mode."""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.arrays import Array
from bayesfound.fits.base import SUMMARY_COLUMNS, Fit
from bayesfound.fits.loo import LeverageLoo, refuse_groups
from bayesfound.inference.draws import Draws
from bayesfound.inference.map import Mode
from bayesfound.predictive.rows import RowBlock, Rows
from bayesfound.spec import Spec

_CHAINS, _DRAWS = 4, 1000


class MapFit(Fit):
    """The coefficients' mode, with the scales at the mode of their marginal posterior.

    Intervals condition on the fitted amounts of smoothing. They are Student-t with n − edf
    degrees of freedom, as in least squares, or normal if σ is fixed. `predict_draws` and
    `to_arviz` hold independent draws from that same approximation.
    """

    def __init__(self, spec: Spec, mode: Mode) -> None:
        super().__init__(spec, seed=0)
        self._mode, self._latent, self._edf = mode, mode.latent, mode.edf
        self._heading, self._row_cost = "MAP fit", 0
        self._freedom = _degrees_of_freedom(spec, mode)
        self._scale_draws = mode.scales[None].copy()
        self._remarks = []
        if self._freedom < 1e-6:
            self._freedom = np.nan
            self._remarks.append("The fit passes through every row, so it has no intervals.")
            if not any(scale.is_learned for scale in spec.scales[1:]):
                self._scale_draws[0, 0] = np.nan

    def loo(self, group: str | None = None) -> LeverageLoo:
        """Return leave-one-out scores from the leverages, with the amounts of smoothing held."""
        refuse_groups(group)
        design, noise = self.spec.design, self._noise

        def score(block: RowBlock) -> Array:
            estimate, sd = self._moments(block, with_noise=False)
            precision = design.precisions(block.table)
            share = np.minimum(design.counts(block.table), 1)
            leverage = share * precision * (sd / noise) ** 2
            leverage[leverage > 1 - 1e-10] = 1
            with np.errstate(divide="ignore", invalid="ignore"):
                residual = (design.observed(block.table) - estimate) / (1 - leverage)
                variance = 1 / precision + (sd / noise) ** 2 / (1 - leverage)
                # σ is estimated again without the row, which is exact for least squares.
                lost = share * precision * residual**2 * (1 - leverage) / noise**2
                shrink = np.maximum(1 + (share - lost) / (self._freedom - share), 1e-16)
                scale = noise * np.sqrt(variance * shrink)
                held_out = _log_student(residual, scale, self._freedom - share)
            return np.column_stack([held_out, self._log_density(block), leverage])

        return LeverageLoo.of(self.spec, Rows(self.spec, self.spec.rows).map(score, 3))

    @property
    def _noise(self) -> float:
        return float(self._scale_draws[0, 0])

    @cached_property
    def _weights(self) -> tuple[Array, Array]:
        """The design's weights at the mode, and a root of their covariance."""
        layout = self.spec.layout
        return (
            layout.base_weights + layout.to_weights @ self._latent,
            layout.to_weights @ self._mode.root.T,
        )

    @cached_property
    def _draws(self) -> Draws:  # type: ignore[override]
        rng, shape = np.random.default_rng(self.seed), (_CHAINS, _DRAWS, 1)
        stretch = np.ones(shape)
        if self._freedom != np.inf:
            stretch = np.sqrt(self._freedom / rng.chisquare(self._freedom, shape))
        noise = rng.standard_normal((_CHAINS, _DRAWS, len(self._latent))) @ self._mode.root
        return Draws("laplace", self._latent + stretch * noise, stretch * self._scale_draws[0], {})

    def _summary(self, prob: float, scales: list[int]) -> pd.DataFrame:
        base, matrix = self.spec.coef_map
        estimate = base + matrix @ self._latent
        sd = np.where(np.isnan(base), np.nan, np.linalg.norm(matrix @ self._mode.root.T, axis=1))
        cornered = [self.spec.layout.column(j).name for j in self._mode.cornered]
        sd[self.spec.coef_names.isin(cornered)] = np.nan
        rows = [self._interval(estimate, sd, prob), self._scale_summary(prob)[scales]]
        values = np.vstack(rows)
        priors = {column.name: column.prior for column in self.spec.layout.unpenalised}
        shown = [
            *map(priors.get, self.spec.coef_names),
            *(self.spec.scales[i].prior for i in scales),
        ]
        for row, prior in zip(values, shown, strict=True):
            if prior and prior.kind == "given":
                row[2:] = np.clip(row[2:], *prior.bounds)
        return pd.DataFrame(values, columns=SUMMARY_COLUMNS)

    def _scale_summary(self, prob: float) -> Array:
        """σ gets its chi-squared interval, and each τ a log-normal one from the curvature."""
        value, tail = self._scale_draws[0], (1 - prob) / 2
        is_learned = [scale.is_learned for scale in self.spec.scales]
        log_sd = np.where(is_learned, self._mode.log_scale_sd, 0)
        with np.errstate(over="ignore"):
            ratios = np.exp(np.outer(log_sd, special.ndtri([tail, 1 - tail])))
        if is_learned[0]:
            log_sd[0] = np.sqrt(0.5 / self._freedom)
            with np.errstate(divide="ignore"):
                ratios[0] = np.sqrt(self._freedom / special.chdtri(self._freedom, [tail, 1 - tail]))
        return value[:, None] * np.column_stack([np.ones(len(value)), log_sd, ratios])

    def _moments(self, block: RowBlock, with_noise: bool) -> tuple[Array, Array]:
        weights, root = self._weights
        variance = np.square(block.columns @ root).sum(axis=1)
        if with_noise:
            variance += self._noise**2 / self.spec.design.precisions(block.table)
        return block.offset + block.columns @ weights, np.sqrt(variance)

    def _interval(self, estimate: Array, sd: Array, prob: float) -> Array:
        sd = np.full_like(sd, np.nan) if np.isnan(self._freedom) else sd
        reach = special.stdtrit(self._freedom, (1 + prob) / 2) * sd
        return np.column_stack([estimate, sd, estimate - reach, estimate + reach])

    def _predict(self, block: RowBlock, kind: str, prob: float) -> Array:
        return self._interval(*self._moments(block, kind == "observation"), prob)

    def _log_density(self, block: RowBlock) -> Array:
        estimate, sd = self._moments(block, with_noise=True)
        return _log_student(self.spec.design.observed(block.table) - estimate, sd, self._freedom)


def _degrees_of_freedom(spec: Spec, mode: Mode) -> float:
    """Return n − edf, or more if σ's own prior makes it better known than the data do.

    A term with a given λ costs none: its prior scales with σ, and so tells of σ too.
    """
    prior = spec.scales[0].prior
    if prior is None or prior.kind == "fixed":
        return np.inf
    tied = sum(mode.edf[block.latent].sum() for block in spec.layout.penalised if block.lam)
    from_prior = 0.5 / mode.log_scale_sd[0] ** 2 if prior.kind == "given" else np.nan
    return float(np.fmax(spec.count - mode.edf.sum() + tied, from_prior))


def _log_student(residual: Array, scale: Array, freedom: Array | float) -> Array:
    nu = np.minimum(freedom, 1e15)
    constant = np.log(special.poch(nu / 2, 0.5) / np.sqrt(nu * np.pi) / scale)
    return constant - (nu + 1) / 2 * np.log1p((residual / scale) ** 2 / nu)
