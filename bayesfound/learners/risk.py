"""Empirical risk: the average loss of a fit's decisions on a table."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bayesfound.base.errors import BayesfoundError, counted, warn
from bayesfound.data.sources import open_source
from bayesfound.data.table import name_rows
from bayesfound.formula.expressions import columns_in
from bayesfound.results.prediction import losses
from bayesfound.results.prediction.forecaster import Forecaster
from bayesfound.results.prediction.losses import Loss


def risk(
    fit: Forecaster,
    data: object = None,
    loss: Loss = "squared",
    *,
    actions: Iterable[Any] | None = None,
    **options: Any,
) -> float:
    """Return the mean over the rows of loss(truth, ``fit.decide(...)``).

    On the training rows, the default, it is too hopeful: pass rows that the fit has not seen.
    Rows count by the fit's frequency weights if the table has that column.
    """
    if not isinstance(fit, Forecaster):
        raise BayesfoundError(
            f"risk() takes a fit first, such as model.map(), not {type(fit).__name__}."
        )
    response, table = fit._response, fit._rows
    actions = None if actions is None else list(actions)
    if data is not None:
        names = list(columns_in(response.expression))
        source = open_source(data, names)
        names += [name for name in (response.freq_weights, response.trials) if name in source.names]
        table = source.table(names, trained=fit._rows.types)
    decision = fit.decide(data, loss=loss, actions=actions, **options)["decision"]
    is_used = ~table.missing(table.columns)[0] & decision.notna().to_numpy()
    if not (counts := response.counts(table) * is_used).sum():
        raise BayesfoundError("No row has both a response and a prediction. Pass complete rows.")
    if not is_used.all():
        left_out = counted(int((~is_used).sum()), "row")
        warn(f"The risk leaves out {left_out} of {len(table):,} with no response or no prediction.")
    response.require_uncensored("risk()")
    truth, chosen = response.observed(table.take(is_used)), decision.to_numpy()[is_used]

    kind, weights = losses.kind_of(loss), counts[is_used]
    # A number that training never had is simply a miss.
    if fit._classifies(loss) and (response.classes or kind != "zero_one"):
        assert fit._labels is not None
        codes = fit._codes(table.take(is_used))
        if (codes < 0).any():
            raise BayesfoundError(
                f"{response.expression.text} is {truth[codes < 0][0]:g} in some rows, and was "
                "never that in training. Correct those rows."
            )
        if kind != "squared":
            costs = losses.cost_table(loss, fit._labels, actions)
            values = costs.to_numpy()[codes, costs.columns.get_indexer(chosen)]
            return float(np.average(values, weights=weights))
        truth = losses.label_numbers(fit._labels)[codes]
    values = losses.on_arrays(loss)(truth, chosen)
    if np.isnan(values).any():
        rows = name_rows(table.index[is_used], np.isnan(values))
        raise BayesfoundError(f"The loss is NaN in {rows}. Define it for those responses.")
    return float(np.average(values, weights=weights))
