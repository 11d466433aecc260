"""Fits that are made of draws."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, warn
from bayesfound.base.records import record
from bayesfound.base.runtime import computing
from bayesfound.data.table import Withheld, name_rows, sampled
from bayesfound.inference.laplace.propriety import require_proper_prior
from bayesfound.inference.map import find_map
from bayesfound.inference.nonsmooth.support_vectors import is_svm
from bayesfound.inference.samplers.draws import Draws, Mixing, mixing_columns
from bayesfound.inference.samplers.edf import mean_edf
from bayesfound.inference.samplers.evidence import FEWEST_DRAWS, log_evidence
from bayesfound.inference.samplers.log_prior import log_prior
from bayesfound.inference.summaries import median_and_spread, summarise
from bayesfound.linalg.columns import Columns
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.sites import site_values
from bayesfound.results.checks.findings import Finding, check_mixing
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.fits import psis
from bayesfound.results.fits.base import Fit
from bayesfound.results.fits.diagnostics import Diagnostics
from bayesfound.results.fits.evaluator import Evaluator, Form
from bayesfound.results.fits.loo import by_observation
from bayesfound.results.fits.map_fit import MapFit
from bayesfound.results.fits.observations import Observations
from bayesfound.results.fits.psis import LeftOut, psis_result
from bayesfound.results.prediction.forecaster import SUMMARY_COLUMNS
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock, Rows

if TYPE_CHECKING:
    from arviz_stats.utils import ELPDData

_WILD = 10  # sd over mean, at which the mean of 4,000 draws is uncertain by a sixth.
_ROUGH_EVIDENCE = 0.3  # A standard error of its log that earns a warning.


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

    def __init__(self, model: LatentModel, draws: Draws, seed: int) -> None:
        super().__init__(model, seed)
        self._draws = draws
        self._latent = draws.latent.mean(axis=(0, 1))
        self._hyper_draws = np.concatenate(draws.hyperparameters)
        self._remarks = []

    def samples(self, group_by_chain: bool = False) -> dict[str, Array]:
        """Return the draws under the program's site names, as NumPyro's `Predictive` takes them."""
        sites = site_values(
            self._model, self._draws.latent, self._draws.hyperparameters, self._draws.local
        )
        return {
            name: v.copy() if group_by_chain else np.concatenate(v) for name, v in sites.items()
        }

    def _stored(self) -> dict[str, object]:
        return {"model": self._model, "draws": self._draws, "seed": self.seed}

    def _centre(self) -> Mixture:
        # The mean of a network's weights means nothing, and a link bends small groups' means.
        model = self._model
        is_curved = model.nonlinear or (model.indexed and not model.family.is_quadratic)
        return self._few_draws() if is_curved else super()._centre()

    def _curves(self, evaluate: Callable[[Evaluator], Array], form: Form) -> Curves:
        own = self._mixture(self.seed)
        at = Evaluator(
            self._model, own.latent.T, own.hyperparameters.T, np.ones(len(own), bool), self.seed
        )
        # A prior is meant to be wild.
        is_exponential = form.is_exponential and self._draws.engine != "prior"
        return Curves.of_draws(
            evaluate(at),
            len(self._draws.latent),
            by_median=form.lacks_moments,
            is_exponential=is_exponential,
        )

    def _parameter_curves(self, names: list[str]) -> Curves:
        places = list(map(self._parameter_names.index, names))
        draws = self._parameter_draws(self._shown_places)[..., places]
        return Curves.of_draws(np.concatenate(draws).T[None], len(draws))

    def _ratios(self, summaries: Array) -> Array:
        return median_and_spread(np.exp(np.concatenate(self._model.coef(self._draws.latent)).T))

    @cached_property
    def _edf(self) -> Array:  # type: ignore[override]
        with computing(self._model.latent.dense_size):
            return mean_edf(self._model, self._draws)

    def _parameter_draws(self, hyperparameters: list[int]) -> Array:
        shown = self._model.shown(self._draws.hyperparameters)
        return np.concatenate(
            [
                self._model.coef(self._draws.latent),
                self._model.thresholds(self._draws.latent, self._draws.hyperparameters),
                shown[..., hyperparameters],
            ],
            axis=-1,
        )

    def _summary(self, prob: float, hyperparameters: list[int]) -> pd.DataFrame:
        values = np.concatenate(self._parameter_draws(hyperparameters)).T.copy()
        return pd.DataFrame(summarise(values, prob), columns=SUMMARY_COLUMNS)

    def _row_cost(self, quantity: Quantity) -> int:
        return len(self._hyper_draws)

    def _summarise_block(self, columns: Columns, predictor: int, prob: float) -> Array:
        return summarise(columns.predictors(self._mixture(0).latent.T)[predictor], prob)

    def _lacks_moments(self, block: RowBlock, quantity: Quantity) -> Array:
        marks = super()._lacks_moments(block, quantity)
        for each in block.fresh:
            marks[each.rows] |= quantity.lacks_moments(each.term.predictor)
        return marks

    def _predict(self, block: RowBlock, quantity: Quantity, prob: float, seed: int) -> Array:
        mixture, is_heavy = self._mixture(seed), self._lacks_moments(block, quantity)
        if is_heavy.all():
            return mixture.median_summary(block, quantity, prob)[None]
        summary = mixture.summary(block, quantity, prob)
        if is_heavy.any():
            summary[0, is_heavy] = mixture.median_summary(block, quantity, prob)[is_heavy]
        return summary

    def _steady(
        self, summaries: Array, rows: Rows, quantity: Quantity, prob: float, seed: int
    ) -> None:
        # A prior is meant to be wild, but exp(σ²/2) would overflow under it.
        is_prior = self._draws.engine == "prior"
        if not quantity.may_run_wild or (is_prior and quantity.is_linked):
            return
        estimate, sd, lower, upper = summaries.T
        is_unsteady = (sd > _WILD * np.where(lower < 0, upper - lower, estimate)) & (
            quantity.kind != "observation"
        )
        if (is_carried := is_unsteady | ((estimate > upper) & (upper > 0))).any():
            median = partial(self._mixture(seed).median_summary, quantity=quantity, prob=prob)
            positions = np.flatnonzero(is_carried)
            summaries[positions] = rows.map(median, 4, self._row_cost(quantity), positions)
            warn(
                f"In {name_rows(rows.table.index, is_carried)} a few extreme draws carry the mean, "
                "as happens far from the data. The estimate there is the median."
            )

    def _log_density(self, block: RowBlock) -> Array:
        return self._mixture(self.seed).log_density(block)


@record("fit/posterior", "model draws seed mixing notes", derived="labels=_labels edf=_edf")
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
        self, model: LatentModel, draws: Draws, seed: int, mixing: Mixing, notes: Sequence[str]
    ) -> None:
        super().__init__(model, draws, seed)
        self.engine, self.problems = draws.engine, tuple(mixing.problems)
        chains, length = draws.hyperparameters.shape[:2]
        self._heading = f"Posterior ({chains} × {length:,} draws, {self.engine} engine)"
        self.verdict, self._mixing, self._notes = mixing.verdict, mixing, list(notes)
        self._remarks = [*notes, self.verdict]

    def _stored(self) -> dict[str, object]:
        return {**super()._stored(), "mixing": self._mixing, "notes": self._notes}

    def loo(self, group: object = None) -> "ELPDData":
        """Return ArviZ's Pareto-smoothed leave-one-out result, computed a block at a time.

        With `group`, a column's name or a label for each row, whole groups are left out.
        """
        self._model.family.require_probabilities("leave-one-out density")
        if group is not None:
            return self._as_sampled._left_out_groups(group)
        found, observations = self._left_out, Observations.of(self._response, self._rows)
        scores, fitted = by_observation(found.scores, found.fitted, observations)
        return psis_result(scores, fitted, found.pareto_k[observations.rows], found.draws)

    def held_out(self) -> Array:
        return self._response.as_responses(self._left_out.means, self._rows)

    def _sampling_checks(self) -> list[Finding]:
        return check_mixing(self._mixing)

    def _diagnostics(self) -> Diagnostics:
        own = self._as_sampled
        shown, has_rows = self._shown_places, not isinstance(self._rows, Withheld)
        names = self._parameter_names
        series = dict(zip(names, np.moveaxis(own._parameter_draws(shown), 2, 0), strict=True))
        left_out = self._some_left_out if has_rows and self._has_probabilities else None
        hyperparameters = names[len(self._model.coef.names) :]
        return Diagnostics(
            series, hyperparameters, self._draws.statistics, own._log_prior, left_out
        )

    @cached_property
    def _some_left_out(self) -> LeftOut | None:
        """Leave-one-out for all the rows or a sample of them; None if the draws are too few."""
        if len(self._hyper_draws) < psis.FEWEST_DRAWS:
            return None
        if len(self._rows) <= psis.SAMPLED_ROWS:
            return self._left_out
        return self._leave_out(sampled(len(self._rows), psis.SAMPLED_ROWS))

    def _refit_mode(self) -> MapFit:
        """Return the `MapFit` of the same model."""
        model = (self._sampled_from or self)._model
        if is_svm(model):
            raise BayesfoundError("A support vector machine's mode comes from model.map().")
        with computing(model.latent.dense_size):
            mode = MapFit(find_map(model, None))
        return (
            mode._with_model(replace(mode._model, rows=self._rows)) if self._sampled_from else mode
        )

    def log_evidence(self) -> Estimate:
        """Return log p(y), with every constant, as a float whose `se` is its Monte Carlo error.

        It is the average of the likelihood over the prior, so it depends on the prior's width.
        """
        return self._evidence

    @cached_property
    def _evidence(self) -> Estimate:
        model, draws = self._model, self._as_sampled._draws
        model.family.require_probabilities("evidence")
        require_proper_prior(model, "evidence")
        if model.nonlinear and not draws.evidence:
            raise BayesfoundError(
                "NUTS gives no evidence for a network or a learned width. Compare by loo(), or "
                "learn up to three widths, under priors without bounds, with engine='auto'."
            )
        if draws.hyperparameters.shape[1] < FEWEST_DRAWS:
            raise BayesfoundError(f"The evidence needs {FEWEST_DRAWS} draws a chain. Take more.")
        with computing(model.latent.dense_size):
            value, error = draws.evidence or log_evidence(
                model, draws, np.random.default_rng(self.seed)
            )
        if not error < _ROUGH_EVIDENCE:
            warn(f"The log evidence is uncertain by {error:.2g} or more. Take more draws.")
        return Estimate(value, error)

    @property
    def _as_sampled(self) -> "Posterior":
        """Importance weights need draws of the posterior itself, with no sandwich adjustment."""
        if (latent := self._draws.sampled) is None:
            return self
        draws = replace(self._draws, latent=latent, sampled=None)
        return Posterior(self._model, draws, self.seed, self._mixing, self._notes)

    @cached_property
    def _left_out(self) -> LeftOut:
        return self._leave_out(np.arange(len(self._rows)))

    def _leave_out(self, positions: Array) -> LeftOut:
        efficiency = psis.efficiency_of(self._model, self._draws)
        return psis.pareto_smoothed(self._as_sampled._mixture(self.seed), efficiency, positions)

    def _some_held_out(self) -> tuple[Array, Array]:
        found = self._some_left_out
        if found is None:
            return np.arange(len(self._rows)), np.atleast_2d(
                self.predict()["estimate"].to_numpy().T
            )
        return found.positions, found.means

    @cached_property
    def _log_prior(self) -> Array | None:
        with suppress(BayesfoundError), computing(0):  # A loaded fit may lack a prior's class.
            return log_prior(self._model, self._draws)
        return None

    def _summary(self, prob: float, hyperparameters: list[int]) -> pd.DataFrame:
        return (
            super()
            ._summary(prob, hyperparameters)
            .assign(**mixing_columns(self._parameter_draws(hyperparameters)))
        )


@record("fit/prior", "model draws seed", derived="labels=_labels edf=_edf")
class PriorDraws(Sampled):
    """Independent draws from the prior. Its predictions are the prior predictive distribution."""

    def __init__(self, model: LatentModel, draws: Draws, seed: int) -> None:
        super().__init__(model, draws, seed)
        self._heading = f"Prior ({len(self._hyper_draws):,} draws)"

    def check(self, data: object = None) -> NoReturn:
        raise BayesfoundError("Draws from the prior were not fitted to the rows. Use sample().")

    def loo(self, group: object = None) -> NoReturn:
        raise BayesfoundError("Draws from the prior have no leave-one-out score. Use sample().")

    def held_out(self) -> Array:
        raise BayesfoundError("Draws from the prior have no held-out predictions. Use sample().")
