"""Fits that are made of draws."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bayesfound.arrays import Array
from bayesfound.errors import BayesfoundError, warn
from bayesfound.fits.base import Fit
from bayesfound.fits.loo import pareto_smoothed, psis_loo, refuse_groups
from bayesfound.inference.draws import Draws, Mixing
from bayesfound.inference.edf import mean_edf
from bayesfound.inference.evidence import FEWEST_DRAWS, log_evidence
from bayesfound.inference.propriety import require_proper_prior
from bayesfound.numerics.columns import Columns
from bayesfound.numerics.convergence import convergence
from bayesfound.numerics.runtime import computing, slices
from bayesfound.predictive.forecaster import SUMMARY_COLUMNS
from bayesfound.predictive.mixture import summarise
from bayesfound.predictive.quantity import Quantity
from bayesfound.predictive.rows import RowBlock
from bayesfound.program import site_values
from bayesfound.spec import Spec
from bayesfound.terms.base import Sweep, Term

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData


_ROUGH_EVIDENCE = 0.3


class Estimate(float):
    """A number with its Monte Carlo standard error, `se`."""

    se: float

    def __new__(cls, value: float, se: float = 0.0) -> "Estimate":
        estimate = super().__new__(cls, value)
        estimate.se = se
        return estimate

    def __repr__(self) -> str:
        return f"{self:.4f} (Monte Carlo se {self.se:.2g})"


class Sampled(Fit):
    """A fit whose estimates are means over draws, and whose intervals are their quantiles."""

    def __init__(self, spec: Spec, draws: Draws, seed: int) -> None:
        super().__init__(spec, seed)
        self._draws = draws
        self._latent = draws.latent.mean(axis=(0, 1))
        self._scale_draws = np.concatenate(draws.scales)
        self._remarks = []

    def samples(self, group_by_chain: bool = False) -> dict[str, Array]:
        """Return the draws under the program's site names, as NumPyro's `Predictive` takes them."""
        sites = site_values(self.spec, self._draws.latent, self._draws.scales, self._draws.local)
        return {
            name: v.copy() if group_by_chain else np.concatenate(v) for name, v in sites.items()
        }

    def contribution(self, k: int, term: Term, sweep: Sweep, prob: float) -> pd.DataFrame:
        for each in self.spec.flexible:
            if each.predictor == k and each.term.label == term.label:
                mixture = self._mixture(self.seed)
                with computing(self.spec.width):
                    parts = [
                        each.values(sweep.inputs[rows], mixture.latent.T, mixture.scales.T)
                        for rows in slices(len(sweep.inputs), 256)
                    ]
                values = np.vstack(parts)
                values -= values.mean(axis=0, keepdims=True)
                return pd.DataFrame(summarise(values, prob), columns=SUMMARY_COLUMNS)
        return super().contribution(k, term, sweep, prob)

    @cached_property
    def _edf(self) -> Array:  # type: ignore[override]
        with computing(self.spec.dense_size):
            return mean_edf(self.spec, self._draws)

    def _parameter_draws(self, scales: list[int]) -> Array:
        shown = self.spec.shown_scales(self._draws.scales.T).T
        return np.concatenate([self.spec.coef(self._draws.latent), shown[..., scales]], axis=-1)

    def _summary(self, prob: float, scales: list[int]) -> pd.DataFrame:
        values = np.concatenate(self._parameter_draws(scales)).T.copy()
        return pd.DataFrame(summarise(values, prob), columns=SUMMARY_COLUMNS)

    def _row_cost(self, quantity: Quantity) -> int:
        return len(self._scale_draws)

    def _contrast(self, columns: Columns, predictor: int, prob: float) -> Array:
        return summarise(columns.predictors(self._mixture(0).latent.T)[predictor], prob)

    def _predict(self, block: RowBlock, quantity: Quantity, prob: float, seed: int) -> Array:
        return self._mixture(seed).summary(block, quantity, prob)

    def _log_density(self, block: RowBlock) -> Array:
        return self._mixture(self.seed).log_density(block)


class Posterior(Sampled):
    """Draws from the full posterior.

    Attributes
    ----------
    engine
        The sampler that made the draws: ``"collapsed"``, ``"whitened"`` or ``"nuts"``.
    problems
        Why the draws cannot be trusted; empty if R-hat, ESS and divergences are in order.
    seed
        The seed that repeats the run, also when none was given.
    """

    def __init__(
        self, spec: Spec, draws: Draws, seed: int, mixing: Mixing, notes: Sequence[str]
    ) -> None:
        super().__init__(spec, draws, seed)
        self.engine, self.problems = draws.engine, tuple(mixing.problems)
        chains, length = draws.scales.shape[:2]
        self._heading = f"Posterior ({chains} × {length:,} draws, {self.engine} engine)"
        self.verdict = _verdict(mixing)
        self._remarks = [*notes, self.verdict]

    def loo(self, group: str | None = None) -> "ELPDData":
        """Return ArviZ's Pareto-smoothed leave-one-out result, computed a block at a time."""
        refuse_groups(group)
        self.spec.family.require_probabilities("leave-one-out density")
        return psis_loo(self.spec, self._draws.scales.shape[:2], self._left_out)

    def held_out(self) -> Array:
        return self.response.as_responses(self._left_out[:, 3:].T, self.rows)

    def log_evidence(self) -> Estimate:
        """Return log p(y), with every constant, as a float whose `se` is its Monte Carlo error.

        It is the average of the likelihood over the prior, so it depends on the prior's width.
        """
        return self._evidence

    @cached_property
    def _evidence(self) -> Estimate:
        spec, draws = self.spec, self._draws
        spec.family.require_probabilities("evidence")
        require_proper_prior(spec, "evidence")
        if spec.flexible and not draws.evidence:
            raise BayesfoundError(
                "NUTS gives no evidence for a network or a learned width. Compare by loo(), or "
                "learn up to three widths, under priors without bounds, with engine='auto'."
            )
        if draws.scales.shape[1] < FEWEST_DRAWS:
            raise BayesfoundError(f"The evidence needs {FEWEST_DRAWS} draws a chain. Take more.")
        with computing(spec.dense_size):
            value, error = draws.evidence or log_evidence(
                spec, draws, np.random.default_rng(self.seed)
            )
        if not error < _ROUGH_EVIDENCE:
            warn(f"The log evidence is uncertain by {error:.2g} or more. Take more draws.")
        return Estimate(value, error)

    @cached_property
    def _left_out(self) -> Array:
        return pareto_smoothed(self._draws, self._mixture(self.seed))

    def _summary(self, prob: float, scales: list[int]) -> pd.DataFrame:
        series = np.moveaxis(self._parameter_draws(scales), -1, 0)
        parts = [convergence(series[part]) for part in slices(len(series), 16)]
        bulk, tail, r_hat = np.hstack(parts)
        return super()._summary(prob, scales).assign(ess_bulk=bulk, ess_tail=tail, r_hat=r_hat)


class PriorDraws(Sampled):
    """Independent draws from the prior. Its predictions are the prior predictive distribution."""

    def __init__(self, spec: Spec, draws: Draws, seed: int) -> None:
        super().__init__(spec, draws, seed)
        self._heading = f"Prior ({len(self._scale_draws):,} draws)"

    def loo(self) -> None:
        raise BayesfoundError("Draws from the prior have no leave-one-out score. Use sample().")

    def held_out(self) -> Array:
        raise BayesfoundError("Draws from the prior have no held-out predictions. Use sample().")


def _verdict(mixing: Mixing) -> str:
    if not mixing.problems:
        return (
            f"The chains mixed well: R-hat is at most {mixing.r_hat:.3f}, and the effective "
            f"sample size at least {mixing.ess:,.0f}."
        )
    remedy = "Take more draws"
    if mixing.divergences:
        remedy = "Raise target_accept toward 1"
    if mixing.divergences or mixing.is_poor:
        remedy += ", use tighter priors, or remove terms that duplicate each other"
    return f"These draws cannot be trusted: {'; '.join(mixing.problems)}. {remedy}."
