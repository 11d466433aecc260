"""Fits side by side: that they are of the same rows, and their leave-one-out scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, warn, warning_about
from bayesfound.formula.expressions import columns_in
from bayesfound.inference.summaries import error_of_total
from bayesfound.learners.simplex import stack_densities
from bayesfound.results.prediction.forecaster import Forecaster

Fits = Mapping[Any, Forecaster]


def compare(fits: Fits, group: object = None) -> pd.DataFrame:
    """Return a row for each fit, best first, by the leave-one-out log predictive density.

    `elpd` is that score and `se` its standard error, `p` the effective number of parameters,
    `elpd_diff` the score less the best one's and `dse` the standard error of that difference,
    `weight` the stacking weight, and `method` how the rows were left out. With `group`, whole
    groups are left out, as in ``loo(group=)``.
    """
    require_alike(fits)
    results, scores = loo_scores(fits, group)
    gaps = scores - scores[:, [scores.sum(axis=0).argmax()]]
    table = pd.DataFrame(
        {
            **{
                name: [float(getattr(each, name)) for each in results]
                for name in ("elpd", "se", "p")
            },
            "elpd_diff": gaps.sum(axis=0),
            "dse": list(map(error_of_total, gaps.T)),
            "weight": stack_densities(scores),
            "method": [getattr(each, "method", "Pareto smoothing") for each in results],
            "warning": [bool(getattr(each, "warning", False)) for each in results],
        },
        pd.Index(list(fits), tupleize_cols=False),
    )
    return table.sort_values("elpd", ascending=False, kind="stable")


def loo_scores(fits: Fits, group: object = None) -> tuple[list[Any], Array]:
    """Return each fit's ``loo()``, and their pointwise scores of shape (observations, fits)."""
    require_one_measure(fits)
    results = []
    for name, fit in fits.items():
        try:
            with warning_about(repr(name)):
                results.append(fit.loo(group))
        except BayesfoundError as error:
            hint = " To stack it, give average() a loss." * (group is None)
            raise BayesfoundError(f"{name!r} has no leave-one-out score. {error}{hint}") from error
        if not np.isfinite(results[-1].elpd):
            raise BayesfoundError(
                f"{name!r} cannot predict some rows from the others, so its leave-one-out score is "
                "undefined. Simplify it, or leave it out."
            )
    return results, np.column_stack([result.elpd_i.to_numpy() for result in results])


def require_one_measure(fits: Fits) -> None:
    """A density and a probability can be compared only if the values are a unit apart."""
    kinds = {name: fit._response.family.response for name, fit in fits.items()}
    dense = [name for name, kind in kinds.items() if kind == "number"]
    plain = [name for name in dense if not fits[name]._response.family.has_zeros]
    if plain and len(plain) < len(dense) and (_truths(fits[plain[0]]) == 0).any():
        raise BayesfoundError(
            f"{listing(plain)} gives a zero a density and others give it a probability, so their "
            "log scores cannot be compared. Use risk(), or average() with a loss."
        )
    if not dense or len(dense) == len(fits):
        return
    if any(fit._response.classes for fit in fits.values()):
        raise BayesfoundError(
            f"{listing(dense)} gives densities and the others give probabilities of classes, so "
            "their log scores cannot be compared. Use risk(), or average() with a loss."
        )
    warn(
        f"{listing(dense)} gives densities and the others give probabilities of counts. Their log "
        "scores are comparable only where the noise is well above 1."
    )


def require_alike(fits: Fits) -> None:
    if not isinstance(fits, Mapping) or not fits:
        raise BayesfoundError("Pass the fits by name, as in {'line': first, 'curve': second}.")
    for name, fit in fits.items():
        if not isinstance(fit, Forecaster):
            raise BayesfoundError(
                f"{name!r} is a {type(fit).__name__}, not a fit of a formula. Call a Model's map() "
                "or sample() first. To rank programs, give their loo() results to ArviZ's compare."
            )
    (first, fit), *others = fits.items()
    for name, other in others:
        texts = [each._response.expression.text for each in (fit, other)]
        if fit._response.trials != other._response.trials:
            raise BayesfoundError(
                f"{first!r} and {name!r} have different responses: only one counts successes out "
                f"of {fit._response.trials or other._response.trials}. Give both the same trials."
            )
        if texts[0] != texts[1] and not _are_one_classification(fit, other):
            raise BayesfoundError(
                f"{first!r} and {name!r} have different responses, {texts[0]} and {texts[1]}. "
                "Fit both to the same one."
            )
        if cause := _difference(fit, other):
            raise BayesfoundError(
                f"{first!r} and {name!r} were fitted to different rows: {cause}. Fit both to one "
                "table, with the same weights and without rows that either would leave out."
            )


def _are_one_classification(first: Forecaster, second: Forecaster) -> bool:
    """Whether two spellings, such as y, C(y) and I(y == "yes"), sort the rows alike."""
    fits = first, second
    if (
        len({columns_in(fit._response.expression) for fit in fits}) > 1
        or not any(fit._response.classes for fit in fits)
        or any(fit._labels is None or len(fit._rows) != len(first._rows) for fit in fits)
    ):
        return False
    return np.array_equal(*(pd.factorize(fit._codes(fit._rows))[0] for fit in fits))


def _difference(first: Forecaster, second: Forecaster) -> str:
    a, b, text = first._rows, second._rows, first._response.expression.text
    if len(a) != len(b):
        return f"{len(a):,} and {len(b):,} of them"
    if (
        text == second._response.expression.text
        and not first._response.is_censored
        and not np.array_equal(_truths(first), _truths(second))
    ):
        return f"the values of {text} differ, or are in another order"
    if first._response.limits:
        given = (fit._response.given(fit._rows, with_censoring=True) for fit in (first, second))
        ends = [
            [own[x] for x in ("from", "to", "entry", "lower", "upper") if x in own] for own in given
        ]
        if not np.array_equal(ends[0], ends[1]):
            return "their censoring or their bounds differ"
    if not np.array_equal(_weights(first), _weights(second)):
        return "their weights differ"
    # Classes and counts can agree by chance. An index that only numbers the rows tells nothing.
    is_numbered = any(rows.index.equals(pd.RangeIndex(len(rows))) for rows in (a, b))
    shared = a.columns.keys() & b.columns.keys()
    if a.index.equals(b.index) or (
        is_numbered and all(np.array_equal(a.columns[name], b.columns[name]) for name in shared)
    ):
        return ""
    return "their index labels differ"


def _weights(fit: Forecaster) -> Array:
    return fit._response.counts(fit._rows) * fit._response.powers(fit._rows)


def _truths(fit: Forecaster) -> Array:
    if fit._response.classes and fit._labels is not None:
        return fit._labels.to_numpy()[fit._codes(fit._rows)]
    return fit._response.observed(fit._rows)
