"""The best action in each row, for a response that is a number."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.table import name_rows
from bayesfound.results.prediction import losses
from bayesfound.results.prediction.losses import Loss
from bayesfound.results.prediction.weighted import Discrete, Request

_FEW_OUTCOMES = 200  # For a loss that must be called on one value at a time.


def decide_numbers(
    request: Request, loss: Loss, actions: Iterable[Any] | None, known: Array | None
) -> pd.DataFrame:
    """`known` holds the decisions, if they are known better than from the request's values."""
    kind = losses.kind_of(loss)
    function, is_slow = losses.on_arrays(loss), not losses.takes_arrays(loss)
    choices = None if actions is None else losses.listed(actions)

    def choose(part: slice, discrete: Discrete) -> Array:
        if choices is not None:
            each = np.tile(choices.to_numpy()[:, None], part.stop - part.start)
            return np.column_stack([losses.expectation(function, discrete, a) for a in each])
        if kind == "zero_one" and request.masses:
            return losses.likeliest_count(partial(request.masses, part), discrete)
        if kind == "function":
            return losses.best_number(function, discrete)
        chosen = discrete.quantiles([0.5])[0, :, 0] if known is None else known[part]
        return np.column_stack([chosen, losses.expectation(function, discrete, chosen)])

    def decide(part: slice) -> Array:
        discrete = request.discrete(part)
        result = choose(part, discrete.thinned(_FEW_OUTCOMES) if is_slow else discrete)
        if (failed := np.isnan(result).any(axis=1) & ~np.isnan(discrete.values[0, :, 0])).any():
            values = discrete.values[0, failed]
            raise BayesfoundError(
                f"The loss is not finite for some responses that are predicted in "
                f"{name_rows(request.index[part], failed)}, which run from "
                f"{values.min():.4g} to {values.max():.4g}. Define it there, or use a family "
                "that rules those out."
            )
        return result

    if choices is None:
        chosen, expected = request.map(decide, 2).T
        return losses.decisions(chosen, expected, request.index)
    return losses.cheapest(request.map(decide, len(choices)), choices, request.index)
