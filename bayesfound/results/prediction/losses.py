"""Losses, and the actions that minimise their expectation."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.results.prediction.weighted import Discrete

type Function = Callable[[Any, Any], Any]
type Loss = str | pd.DataFrame | Function

NAMED: dict[str, Function] = {
    "squared": lambda truth, action: (truth - action) ** 2,
    "absolute": lambda truth, action: abs(truth - action),
    "zero_one": lambda truth, action: 1.0 * (truth != action),
}
_GOLDEN = (5**0.5 - 1) / 2
_SCAN = np.array([1e-9, 0.005, 0.02, *np.arange(0.05, 0.96, 0.05), 0.98, 0.995, 1 - 1e-9])
_BEYOND_SCAN = 4.0 ** np.arange(-1, 7)[:, None]
_GOLDEN_STEPS = 30
_COUNT_STARTS = np.arange(0.001, 0.9, 0.125)  # Quantiles.
_TIED_ACTIONS, _TIED_NUMBERS = 1e-12, 1e-13  # Relative gaps in expected loss that are rounding.


def kind_of(loss: object) -> str:
    """Return a named loss's name, or ``"table"``, or ``"function"``."""
    if isinstance(loss, pd.DataFrame):
        return "table"
    if isinstance(loss, str) and loss in NAMED:
        return loss
    if callable(loss):
        return "function"
    given = repr(loss) if isinstance(loss, str) else f"a {type(loss).__name__}"
    raise BayesfoundError(
        f"The loss cannot be {given}. Use {listing(NAMED)}, a pandas table of costs with a row "
        "for each truth and a column for each action, or a function of (truth, action)."
    )


def takes_arrays(loss: Loss) -> bool:
    probe = np.array([[1.0, 2.0, 3.0], [2.0, 3.0, 1.0]])
    try:
        with np.errstate(all="ignore"):
            return isinstance(loss, str) or np.shape(loss(probe, probe[::-1])) == probe.shape
    except TypeError, ValueError, LookupError:  # As `if truth > action` raises for arrays.
        return False


def on_arrays(loss: Loss) -> Function:
    """Return the loss as a function of arrays that broadcast, even if it takes single values."""
    function, is_quick = NAMED[loss] if isinstance(loss, str) else loss, takes_arrays(loss)

    def evaluate(truth: Array, action: Array) -> Array:
        if not is_quick or action.dtype == object:
            return _one_by_one(function, truth, action)
        with np.errstate(all="ignore"):
            return np.asarray(function(*np.broadcast_arrays(truth, action)), float)

    return evaluate


def listed(actions: Iterable[Any]) -> pd.Index:
    choices = pd.Index(list(actions), tupleize_cols=False)
    if choices.empty:
        raise BayesfoundError("actions is empty. List at least one.")
    return choices


def _one_by_one(function: Function, truth: Array, action: Array) -> Array:
    try:
        with np.errstate(all="ignore"):
            return np.frompyfunc(function, 2, 1)(truth, action).astype(float)
    except (TypeError, ValueError) as error:
        raise BayesfoundError(
            f"The loss must take (truth, action) and return a number, but failed with: {error}"
        ) from error


def label_numbers(labels: pd.Index) -> Array:
    """Return the numbers that the labels are. Two words count as 0 and, for the event, 1."""
    numbers = np.asarray(pd.to_numeric(labels, errors="coerce"), float)
    if np.isfinite(numbers).all():
        return numbers
    if len(labels) == 2:
        return np.arange(2.0)
    raise BayesfoundError(
        f"The classes {listing(labels)} are not numbers, so squared and absolute loss mean nothing "
        "for them. Use 'zero_one' or a table of costs."
    )


def cost_table(loss: Loss, labels: pd.Index, actions: Iterable[Any] | None) -> pd.DataFrame:
    """Return the costs with a row for each label, in order, and a column for each action."""
    if isinstance(loss, pd.DataFrame):
        table = _matched(loss, labels)
    elif loss == "absolute":
        numbers = label_numbers(labels)
        table = pd.DataFrame(np.abs(np.subtract.outer(numbers, numbers)), labels, labels)
    else:
        columns = labels if actions is None else listed(actions)
        truths, choices = np.ix_(range(len(labels)), range(len(columns)))
        pairs = labels.to_numpy(object)[truths], columns.to_numpy(object)[choices]
        function = NAMED[loss] if isinstance(loss, str) else loss
        table = pd.DataFrame(_one_by_one(function, *pairs), labels, columns)
    costs = table.apply(pd.to_numeric, errors="coerce").astype(float)
    if costs.empty or not np.isfinite(costs.to_numpy()).all() or not costs.columns.is_unique:
        raise BayesfoundError(
            "The costs must be finite numbers, with one column for each action. To rule an action "
            "out for some truth, give it a very large cost."
        )
    return costs


def _matched(table: pd.DataFrame, labels: pd.Index) -> pd.DataFrame:
    """A file's 1 may be the table's "1", and True its 1."""
    rows = [
        [i for i, name in enumerate(table.index) if name == label or str(name) == str(label)]
        for label in labels
    ]
    if unmatched := [label for label, own in zip(labels, rows, strict=True) if len(own) != 1]:
        raise BayesfoundError(
            f"The table of costs needs exactly one row for {listing(unmatched)}, and its rows are "
            f"{listing(table.index)}. Rows are the true classes, and columns the actions."
        )
    return table.iloc[[own[0] for own in rows]].set_axis(labels)


def cheapest(expected: Array, actions: pd.Index, index: pd.Index) -> pd.DataFrame:
    """Pick from expected losses of shape (rows, actions). Of those that tie, the first wins."""
    least = expected.min(axis=1)
    margin = _TIED_ACTIONS * np.abs(expected).min(axis=1)
    chosen = pd.Series(actions[(expected <= (least + margin)[:, None]).argmax(axis=1)], index)
    return decisions(chosen.where(~np.isnan(least)).array, least, index)


def decisions(actions: Any, expected: Array, index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame({"decision": actions, "expected_loss": expected}, index)


def expectation(loss: Function, discrete: Discrete, actions: Array) -> Array:
    """Return the expected loss of one action in each row."""
    truths = discrete.values[0]
    is_known, result = ~np.isnan(truths[:, 0]), np.full(len(actions), np.nan)
    result[is_known] = loss(truths[is_known], actions[is_known, None]) @ discrete.weights
    return result


def best_number(loss: Function, discrete: Discrete) -> Array:
    """Return rows (action, expected loss): a scan of quantiles, then a golden-section search."""

    def cost(actions: Array) -> Array:
        return np.nan_to_num(expectation(loss, discrete, actions), nan=np.inf, posinf=np.inf)

    inner = discrete.quantiles(_SCAN.tolist())[0].T
    # The best action may lie outside the truth's range, as a price does that of a cost.
    reach = (inner[-1] - inner[0] + np.abs(inner).max(axis=0)) * _BEYOND_SCAN
    scan = np.vstack([inner[0] - reach[::-1], inner, inner[-1] + reach])
    rows, costs = np.arange(scan.shape[1]), np.array([cost(actions) for actions in scan])
    # Among equal costs, the most central.
    central = np.argsort(np.abs(np.arange(len(scan)) - len(scan) / 2), kind="stable")
    best = scan[central[costs[central].argmin(axis=0)], rows]
    low = np.where(scan < best, scan, scan[0]).max(axis=0)
    high = np.where(scan > best, scan, scan[-1]).min(axis=0)
    point = low + _GOLDEN * (high - low)
    here = cost(point)
    for _ in range(_GOLDEN_STEPS):
        mirrored = low + high - point
        there = cost(mirrored)
        worse = np.where(there < here, point, mirrored)
        point, here = np.where(there < here, mirrored, point), np.minimum(here, there)
        low, high = np.where(worse < point, worse, low), np.where(worse < point, high, worse)
    # Under a loss with corners, a count's best action is a whole number.
    options = np.array([np.round(point), best, point])
    costs = np.array([cost(options[0]), costs.min(axis=0), here])
    chosen = (costs <= costs.min(axis=0) + _TIED_NUMBERS * np.abs(costs).min(axis=0)).argmax(axis=0)
    result = np.column_stack([options[chosen, rows], costs[chosen, rows]])
    return np.where(np.isfinite(result).all(axis=1, keepdims=True), result, np.nan)


def likeliest_count(mass: Callable[[Array], Array], discrete: Discrete) -> Array:
    """Return rows (the most probable count, 1 − its probability), climbing from the best decile."""
    starts = np.round(discrete.quantiles(_COUNT_STARTS.tolist())[0].T)
    is_known, starts = ~np.isnan(starts[0]), np.nan_to_num(starts)
    heights = np.nan_to_num([mass(start) for start in starts])
    best, height = starts[heights.argmax(axis=0), np.arange(len(is_known))], heights.max(axis=0)
    step = np.ceil(np.diff(starts, axis=0).max(axis=0) / 2).clip(1)
    while (step >= 1).any():
        before = best
        for trial in (np.maximum(before - step, 0), before + step):
            there = np.nan_to_num(mass(trial))
            best, height = np.where(there > height, trial, best), np.maximum(there, height)
        step = np.where(best == before, step // 2, step)
    return np.where(is_known[:, None], np.column_stack([best, 1 - height]), np.nan)
