"""Structure that is left in the residuals: along a column, in their size, or from row to row."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.errors import listing
from bayesfound.data.table import Table
from bayesfound.results.checks.findings import LEVEL, Finding
from bayesfound.results.checks.residuals import LEAST_SHRINKAGE, Basis, Residuals

_MOST_COLUMNS, _MOST_LEVELS = 50, 12
_SMALL_BASIS = 20  # Below this, dependence along a term's column is blamed on the term.
_LEAST_BIAS = 0.25
_LEAST_CORRELATION = 0.1
_LEAST_SPREAD_RATIO = 1.5
_LEAST_DISPROPORTION = 0.15  # The range of the mean squared normal residual among cells, halved.
_CELL_VARIABLES = 3  # In more dimensions, cells are too coarse to show anything.
_LINEARITY_CELLS, _SPREAD_CELLS = (5, 20), 4
_CELLS_PER_BASIS_COLUMN = 2, 8
_ROWS_PER_CELL = 4
_SORTED_ROWS = 50_000  # Enough to place the cells' edges.
_ORDERING_COLUMNS = 10
_LEAST_RANK = 1e-9
_GREATEST_SIZE, _GREATEST_SCORE = 4, 5  # One outlier must not pass for a pattern.
_NO_VARIANCE, _NO_PRODUCTS = 1e-30, 1e-12  # Below these, the scores are rounding error.


def check_patterns(residuals: Residuals) -> Iterator[Finding]:
    cells, explained = _Cells(residuals.table), set[str]()
    if residuals.response.family.is_continuous and residuals.shrinkage <= LEAST_SHRINKAGE:
        yield Finding("residuals", "none are left").failing(
            True,
            "The fit passes through every row, which leaves nothing to check it by.",
            "Check it on held-out rows. Unless a series has taken up the noise, use fewer terms or "
            "more rows.",
        )
        return
    if residuals.are_unseen:  # New rows may be off as a whole, which is no pattern along a column.
        yield _check_level(residuals)
        centred = residuals.scores - residuals.scores.mean(axis=1, keepdims=True)
        residuals = replace(residuals, scores=centred)
    inputs = [name for name in residuals.inputs[:_MOST_COLUMNS] if cells.varies(name)]
    for basis in residuals.bases:
        yield (finding := _check_basis(residuals, basis, cells))
        explained.update(basis.variables if finding.problem and basis.size < _SMALL_BASIS else ())
    curved = {
        name for b in residuals.bases if len(b.variables) <= _CELL_VARIABLES for name in b.variables
    }
    if straight := [name for name in inputs if name not in curved]:
        found = {
            name: _mean_test(residuals, cells, [name], _LINEARITY_CELLS, 1) for name in straight
        }
        bent = [name for name, p in found.items() if p * len(found) < LEVEL]
        explained.update(bent)
        yield Finding(
            "linearity", f"residuals along {listing(straight, 4)}", _least(found.values())
        ).failing(
            bent,
            f"The residuals follow a curve in {listing(bent)}.",
            f"Let the fit bend more there, as with s({bent[0] if bent else ''}).",
        )
    family = residuals.response.family
    if family.has_baseline:
        yield _check_proportionality(residuals, cells)
    elif family.is_continuous and family.is_believed:
        yield _check_spread(residuals, cells, inputs)
    if not residuals.response.freq_weights:  # Tallied rows have lost their order.
        yield _check_dependence(residuals, [name for name in inputs if name not in explained])


class _Cells:
    """Sorts rows into cells of about equal size, keeping equal values together."""

    def __init__(self, table: Table) -> None:
        self.table, step = table, 1 + len(table) // _SORTED_ROWS
        self._sorted = cache(lambda name: np.sort(table.keys(name)[::step]))

    def varies(self, name: str) -> bool:
        return bool(np.count_nonzero(np.diff(self._sorted(name))) > 1)

    def few_levelled(self) -> list[str]:
        types = ((name, self.table.types[name]) for name in self.table.columns)
        return [n for n, t in types if t.kind == "boolean" or 0 < len(t.labels) <= _MOST_LEVELS]

    def of(self, names: Sequence[str], count: int) -> Array:
        labels = [name for name in names if self.table.types[name].kind in ("label", "boolean")]
        numbers = [name for name in names if name not in labels]
        cells = np.zeros(len(self.table), int)
        for name in labels:
            codes = self.table.keys(name).astype(int)
            cells = pd.factorize(cells * (codes.max() + 1) + codes)[0]
        each = min(count, len(self.table) / _ROWS_PER_CELL) / (cells.max() + 1)
        steps = max(2, round(each ** (1 / max(1, len(numbers)))))
        for name in numbers:
            cells = cells * steps + _binned(self.table.keys(name), self._sorted(name), steps)
        return cells


def _binned(values: Array, ordered: Array, count: int) -> Array:
    return np.searchsorted(ordered[np.arange(1, count) * len(ordered) // count], values, "right")


def cell_test(scores: Array, cells: Array, edf: float, inflation: float) -> float:
    """Return the p-value for the claim that the scores have mean 0 in every cell.

    The statistic sums the products of pairs within cells (Zheng 1996), so it allows for unequal
    variances. Its reference is the chi-squared distribution with the same skewness.
    """
    sizes = np.bincount(cells).clip(1)
    first, second, fourth = (np.bincount(cells, x) for x in (scores, scores**2, (scores**2) ** 2))
    variances = np.maximum(second**2 - fourth, 0) / sizes**2
    if not variances.sum() > _NO_VARIANCE:
        return 1.0
    freedom = variances.sum() ** 3 / (variances**1.5).sum() ** 2
    standard = ((first**2 - second) / sizes).sum() / np.sqrt(2 * variances.sum())
    # Half of what the term has spent is taken off, which errs toward silence.
    left = freedom * max(1 - edf / 2 / np.count_nonzero(variances), 0.5)
    return float(
        special.chdtrc(left, max(0, freedom + standard * np.sqrt(2 * freedom)) / inflation)
    )


def _mean_test(
    residuals: Residuals,
    cells: _Cells,
    names: Sequence[str],
    counts: Sequence[int],
    edf: float,
    predictor: int = 0,
) -> float:
    spent, scores = 0 if residuals.are_unseen else edf, residuals.scores[predictor]
    return _least(
        [cell_test(scores, cells.of(names, n), spent, residuals.inflation) for n in counts]
    )


def _least(p_values: Collection[float]) -> float:
    """Return the smallest p-value, allowing for their number."""
    return min(1.0, len(p_values) * min(p_values))


def _worst(tests: dict[str, tuple[float, float]]) -> tuple[str, float, float]:
    """Of p-values and sizes by name, return the least one's name, adjusted p-value and size."""
    name = min(tests, key=lambda name: tests[name][0])
    return name, _least([p for p, _ in tests.values()]), tests[name][1]


def _check_level(residuals: Residuals) -> Finding:
    scores, response = residuals.scores[0], residuals.response
    if response.family.is_believed and response.family.is_normalised and not response.is_censored:
        # Under a link, only these have mean 0 exactly.
        scores = np.nan_to_num(response.targets(residuals.table) - residuals.fitted)[-1]
    bias = scores.mean() / (np.sqrt(np.mean(scores**2)) or 1)
    p = float(2 * special.ndtr(-abs(bias) * np.sqrt(len(scores) / residuals.inflation)))
    return Finding("level", f"the mean residual is {bias:z.2f} of their size", p).failing(
        p < LEVEL and abs(bias) > _LEAST_BIAS,
        f"The predictions are too {'low' if bias > 0 else 'high'} as a whole.",
        "These rows differ from the training rows. Refit with rows like these.",
    )


def _check_basis(residuals: Residuals, basis: Basis, cells: _Cells) -> Finding:
    """Look for structure on scales finer than the term can follow."""
    p, counts = np.nan, [each * basis.size for each in _CELLS_PER_BASIS_COLUMN]
    if len(basis.variables) <= _CELL_VARIABLES:
        p = _mean_test(residuals, cells, basis.variables, counts, basis.edf, basis.predictor)
    if len(basis.variables) == 1 and basis.size < _SMALL_BASIS:
        # With few rows, cells are too coarse to show what neighbours do.
        shuffled = np.random.default_rng(0).permutation(len(residuals.table))
        order = _ordered(shuffled, residuals.table.keys(basis.variables[0]))
        p = _least([p, _neighbour_test(residuals.scores[basis.predictor], order)[0]])
    return Finding(f"basis of {basis.label}", f"edf {basis.edf:.1f} of {basis.size}", p).failing(
        p < LEVEL,
        f"The basis of {basis.label} is too small: the residuals still follow "
        f"{' and '.join(basis.variables)}.",
        basis.remedy,
    )


def _check_spread(residuals: Residuals, cells: _Cells, inputs: list[str]) -> Finding:
    sizes, level = np.abs(residuals.normal).clip(max=_GREATEST_SIZE), residuals.level
    splits = {"the fitted value": _binned(level, np.sort(level), _SPREAD_CELLS)}
    splits |= {
        name: cells.of([name], _SPREAD_CELLS)
        for name in [*inputs, *cells.few_levelled()]
        if name not in residuals.response.variables
    }
    found = {}
    for name, own in splits.items():
        means = pd.Series(sizes).groupby(own).mean()
        ratio = means.max() / means.min() if means.min() > 0 else 1.0
        found[name] = cell_test(sizes - sizes.mean(), own, 0, 1), ratio
    (worst, p, ratio), parameters = _worst(found), residuals.response.family.parameters
    scale = parameters[0].name if parameters else "shape"
    return Finding("spread", f"varies {ratio:.2f}-fold along {worst}", p).failing(
        p < LEVEL and ratio > _LEAST_SPREAD_RATIO,
        f"The noise is not constant: its spread varies {ratio:.1f}-fold along {worst}.",
        f"Give the scale a formula, as in ['y ~ s(x)', '{scale} ~ s(x)']"
        + (", or model log(y), or use family='gamma'." if scale == "sigma" else "."),
    )


def _check_proportionality(residuals: Residuals, cells: _Cells) -> Finding:
    """If a column's effect changes over time, or from cut to cut, it changes the ranks' spread.

    The score is E(z² − 1) for a standard normal z within the row's range of ranks.
    """
    low, high = special.ndtri(residuals.ranks.clip(_LEAST_RANK, 1 - _LEAST_RANK))
    mass, edges = (
        special.ndtr(high) - special.ndtr(low),
        [z * np.exp(-(z**2) / 2) for z in (low, high)],
    )
    within = (edges[0] - edges[1]) / np.sqrt(2 * np.pi) / np.maximum(mass, _LEAST_RANK)
    scores = np.where(mass > _LEAST_RANK, within, low**2 - 1).clip(max=_GREATEST_SIZE**2)
    is_time, response = residuals.response.family.is_continuous, residuals.response
    name, found = f"proportional {'hazards' if is_time else 'odds'}", {}
    for column in dict.fromkeys([*residuals.inputs[:_MOST_COLUMNS], *cells.few_levelled()]):
        if (
            column not in response.variables
            and len(np.unique(own := cells.of([column], _SPREAD_CELLS))) > 1
        ):
            means = pd.Series(scores).groupby(own).mean()
            found[column] = cell_test(scores - scores.mean(), own, 0, 1), np.ptp(means) / 2
    if not found:
        return Finding(name, "there is no column to test")
    worst, p, size = _worst(found)
    remedy = (
        "Compare the families 'lognormal' and 'loglogistic', or 'weibull' with a formula for shape."
        if is_time
        else "Try another link, or family='categorical', which gives each class its own effects."
    )
    return Finding(name, f"least plausible along {worst}", p).failing(
        p < LEVEL and size > _LEAST_DISPROPORTION,
        f"The {name.split()[1]} are not proportional: the effect of {worst} changes "
        f"{'over time' if is_time else 'from one cut to the next'}.",
        remedy,
    )


def _check_dependence(residuals: Residuals, inputs: list[str]) -> Finding:
    """Correlate each residual with the next, in the table's order and in each column's."""
    table, grouping = residuals.table, residuals.grouping
    start, orders = np.arange(len(table)), {}
    # In a table that was sorted by its response, neighbours are alike whatever the model.
    steps = np.diff(residuals.response.observed(table))
    if min(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0)) <= _runs_allowed(residuals):
        start = np.random.default_rng(0).permutation(start)
    else:
        orders["the rows' order"] = start
    for name in inputs[:_ORDERING_COLUMNS]:
        orders[f"the order of {name}"] = order = _ordered(start, table.keys(name))
        if grouping is not None:
            orders[f"the order of {name} within groups"] = _ordered(order, grouping)
    scores = residuals.scores[0]
    if grouping is not None and residuals.are_unseen:  # New rows share their group's error.
        scores = scores - pd.Series(scores).groupby(grouping).transform("mean").to_numpy()
    found = {name: _neighbour_test(scores, order) for name, order in orders.items()}
    if not found:
        return Finding("dependence", "the rows have no order to test")
    worst, p, correlation = _worst(found)
    return Finding("dependence", f"lag-1 correlation {correlation:z.2f} in {worst}", p).failing(
        p < LEVEL and correlation > _LEAST_CORRELATION,
        f"Neighbouring residuals are dependent (autocorrelation {correlation:.2f} in {worst}), so "
        "intervals are too narrow and curves may follow the noise.",
        "Add what the neighbours share: a group effect, a smooth of time, a slope for each group "
        "as in (1 + time|g), or a series: ar1(time, by=g).",
    )


def _ordered(start: Array, keys: Array) -> Array:
    return start[np.argsort(keys[start], kind="stable")]


def _neighbour_test(scores: Array, order: Array) -> tuple[float, float]:
    """Return the p-value against a positive correlation of each with the next, and its size."""
    values = scores[order].clip(-_GREATEST_SCORE, _GREATEST_SCORE)
    products = values[1:] * values[:-1]
    if not (size := np.linalg.norm(products)) > _NO_PRODUCTS:
        return 1.0, 0.0
    return float(special.ndtr(-products.sum() / size)), float(products.sum() / (values @ values))


def _runs_allowed(residuals: Residuals) -> int:
    """Classes that come in blocks may come in any order."""
    classes = residuals.response.classes
    return len(classes.values) - 2 if classes else 0
