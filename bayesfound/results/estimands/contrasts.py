"""Which cells a contrast compares, and how."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, special

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice, suggestion
from bayesfound.data.table import level_text

METHODS = "pairwise", "reference", "consecutive"
SCALES = "difference", "ratio", "odds_ratio"


def level_weights(
    method: Any, levels: pd.Index, reference: object, is_ratio: bool, values_each: int
) -> tuple[list[str], sparse.csr_array]:
    """Return the contrasts' labels, and their weights, of shape (contrasts, levels).

    `values_each` is the number of values that one contrast will hold.
    """
    if isinstance(method, Mapping):
        if reference is not None:
            raise BayesfoundError("Weights need no reference. Remove it.")
        return _given_weights(method, levels, is_ratio)
    if pd.api.types.is_list_like(method):
        raise BayesfoundError(
            f"Give a list of weights a name, as in contrast({{'trend': {list(method)}}})."
        )
    require_choice("method", method, METHODS)
    if method == "consecutive" and reference is not None:
        raise BayesfoundError("Consecutive contrasts have no reference. Use method='reference'.")
    places, is_pairwise = np.arange(len(levels)), method == "pairwise" and reference is None
    count = len(levels) * (len(levels) - 1) // 2 if is_pairwise else len(levels) - 1
    limits.check_array(
        count * values_each, f"The draws of {count:,} contrasts", "Compare with one reference."
    )
    if is_pairwise:
        earlier, later = np.triu_indices(len(levels), 1)
    elif method == "consecutive":
        earlier, later = places[:-1], places[1:]
    else:
        base = 0 if reference is None else _place(reference, levels, "reference")
        earlier, later = np.full(count, base), np.delete(places, base)
    texts, sign, unit = (
        _texts(levels),
        "/" if is_ratio else "-",
        sparse.eye_array(len(levels), format="csr"),
    )
    labels = [f"{texts[j]} {sign} {texts[i]}" for i, j in zip(earlier, later, strict=True)]
    return labels, unit[later] - unit[earlier]


def _given_weights(
    given: Mapping[Any, Any], levels: pd.Index, is_ratio: bool
) -> tuple[list[str], sparse.csr_array]:
    """Read one contrast's weights by level, or named contrasts: such dicts, or lists in order."""
    is_single = all(isinstance(each, Real) for each in given.values())
    named = {"": given} if is_single else given
    weights = np.zeros((len(named), len(levels)))
    for row, own in zip(weights, named.values(), strict=True):
        own = dict(own) if isinstance(own, Mapping | pd.Series) else own
        is_labelled = isinstance(own, dict)
        places = [_place(x, levels, "A weight") for x in own] if is_labelled else range(len(levels))
        values = list(own.values()) if is_labelled else np.asarray(own).ravel().tolist()
        is_valid = len(values) == len(places) and all(isinstance(x, Real) for x in values)
        if not (is_valid and np.isfinite(values).all() and np.any(values)):
            raise BayesfoundError(
                "A contrast's weights are numbers, not all 0: by label, or one for each of "
                f"{listing(levels)}."
            )
        np.add.at(row, list(places), values)
    labels = [_spelled(weights[0], _texts(levels), is_ratio)] if is_single else map(str, named)
    return list(labels), sparse.csr_array(weights)


def _spelled(weights: Array, texts: list[str], is_ratio: bool) -> str:
    parts = []
    for j in sorted(np.flatnonzero(weights), key=lambda j: weights[j] < 0):
        size, signs = abs(weights[j]), "*/" if is_ratio else "+-"
        scaled = f"{texts[j]}^{size:.3g}" if is_ratio else f"{size:.3g} {texts[j]}"
        parts += [signs[int(weights[j] < 0)], texts[j] if size == 1 else scaled]
    return " ".join(["1"] * (parts[0] == "/") + parts[parts[0] in "*+" :])


def _texts(levels: pd.Index) -> list[str]:
    """Spell the levels, with brackets around those that could be read as contrasts."""
    texts = (
        [level_text(x) for x in levels] if levels.dtype.kind == "f" else levels.astype(str).tolist()
    )
    if levels.dtype.kind == "f" and len(short := {f"{x:.4g}": x for x in levels}) == len(levels):
        texts = [min(pair, key=len) for pair in zip(texts, short, strict=True)]
    return [f"({x})" if " - " in x or " / " in x or x.startswith("-") else x for x in texts]


def _place(given: object, levels: pd.Index, argument: str) -> int:
    texts = levels.astype(str).tolist()
    for j, spellings in enumerate(zip(texts, map(level_text, levels), _texts(levels), strict=True)):
        if level_text(given) in spellings:
            return j
    raise BayesfoundError(
        f"{argument} names {given!r}, which is not one of the levels."
        f"{suggestion(str(given), texts)} They are {listing(levels, 20)}."
    )


def cell_weights(
    cells: pd.DataFrame, over: str, labels: list[str], weights: sparse.csr_array
) -> tuple[pd.DataFrame, sparse.csr_array]:
    """Repeat some contrasts at each combination of the other columns that has all their levels."""
    if len(set(labels)) < len(labels):
        raise BayesfoundError(f"Two contrasts of {over} would have one label. Rename its levels.")
    codes = np.column_stack([own.cat.codes for _, own in cells.items()]).astype(int)
    column = list(cells).index(over)
    levels, codes[:, column] = codes[:, column].copy(), 0
    others, homes = np.unique(codes, axis=0, return_inverse=True)
    repeated = sparse.kron(weights, sparse.eye_array(len(others)), format="csr")
    present = repeated[:, levels * len(others) + homes]
    if not len(kept := np.flatnonzero(np.diff(present.indptr) == np.diff(repeated.indptr))):
        raise BayesfoundError(
            f"No two values of {over} occur with the same values of the other columns. Ask again "
            "without those."
        )
    codes = others[kept % len(others)]
    codes[:, column] = kept // len(others)
    order = np.lexsort(codes.T[::-1])
    contrasted = {
        name: pd.Categorical.from_codes(own, labels if name == over else cells[name].cat.categories)
        for name, own in zip(cells, codes[order].T, strict=True)
    }
    return pd.DataFrame(contrasted), present[kept[order]]


def ratios(weights: sparse.csr_array, of_odds: bool, values: Array) -> Array:
    """Return Π values^weights, for values of shape (cells, any) or for their odds."""
    if of_odds:
        return np.exp(weights @ special.logit(values))
    return np.exp(weights @ np.log(abs(values))) * (-1.0) ** (abs(weights) @ (values < 0))
