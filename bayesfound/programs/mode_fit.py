"""The fit that `Program.map()` returns."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd
from numpyro.infer import NUTS

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.inference.summaries import summarise
from bayesfound.programs.bound import Bound, values_of
from bayesfound.programs.fits import ProgramFit
from bayesfound.programs.mode import find_mode
from bayesfound.programs.starts import at_median, initial_states
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.prediction.forecaster import SUMMARY_COLUMNS

_TRIAL_RUNS = 16  # Enough to show whether a site is random.


class ProgramMode(ProgramFit):
    """The mode. Its intervals and draws are normal in the unconstrained coordinates.

    Attributes
    ----------
    collapsed
        The positive sites that ran to 0.
    """

    def __init__(self, bound: Bound) -> None:
        with bound.running():
            kernel = NUTS(bound, init_strategy=partial(at_median))
            (state,) = initial_states(bound, kernel, [jax.random.key(0)], 0)
            self._mode = mode = find_mode(bound, state.z)
        draws = {name: values[None] for name, values in (mode.draws or mode.values).items()}
        super().__init__(bound, draws, 0)
        self._heading = "Joint mode" if mode.is_joint else "Mode"
        self.collapsed, self._remarks = tuple(mode.collapsed), []
        if mode.collapsed:
            self._remarks.append(
                f"The scale {listing(mode.collapsed)} has collapsed to 0, and what it governs has "
                "collapsed with it, although the data may allow larger values. Use sample()."
            )
        elif mode.draws is None:
            self._remarks.append(
                "The search ended where the density is flat, has a corner or still rises, so there "
                "are no intervals. Use proper priors, or sample()."
            )

    @property
    def values(self) -> dict[str, Array]:
        """Each latent site at the mode."""
        return {name: self._mode.values[name][0].copy() for name in self._flat}

    def summary(self, prob: float = 0.95) -> pd.DataFrame:
        modes = self._summarised(self._with_derived(self._mode.values)).values()
        table = super().summary(prob).assign(estimate=np.concatenate([v.ravel() for v in modes]))
        for name, draws in self._mode.scales.items():
            spread = summarise(draws.reshape(len(draws), -1).T.copy(), prob)[:, 1:]
            table.loc[self._entries_of([name]), SUMMARY_COLUMNS[1:]] = spread
        held = [name for name, site in self._bound.sites.items() if site.note == "held"]
        lost = self._entries_of([*self._mode.lost, *held]) if self._mode.draws else table.index
        table.loc[lost, SUMMARY_COLUMNS[1:]] = np.nan
        return table

    def _parameter_curves(self, names: list[str]) -> Curves:
        """Its draws hold the scales fixed, so they have no say on a hypothesis about one."""
        curves, summary = super()._parameter_curves(names), self.summary().loc[names]
        draws = curves.draws.copy()
        draws[
            0,
            summary["sd"].isna().to_numpy()
            | summary.index.isin(self._entries_of([*self._mode.scales])),
        ] = np.nan
        return replace(
            curves, estimate=summary["estimate"].to_numpy()[None], draws=draws, is_mode=True
        )

    def _estimate_and_draws(self, site: str) -> tuple[Array, Array]:
        (estimate,) = self._with_derived(self._mode.values, [site])[site]
        draws = super()._estimate_and_draws(site)[1]
        return estimate, draws if self._mode.draws else draws[:0]

    def _at_estimate(self, table: pd.DataFrame, bound: Bound, site: str) -> pd.DataFrame:
        # A site that rests on fresh draws has no value at the mode, only a mean.
        copies = {name: values[[0] * _TRIAL_RUNS] for name, values in self._mode.values.items()}
        first, *others = bound.over(values_of(site), copies, 0)
        is_drawn = site in self._observed or not all(np.array_equal(first, x, True) for x in others)
        if not is_drawn:
            table["estimate"] = first
        elif self._mode.draws is None:
            raise BayesfoundError("This mode has no draws to simulate from. Use sample().")
        if self._mode.draws is None:
            table[SUMMARY_COLUMNS[1:]] = np.nan
        return table
