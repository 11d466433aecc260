"""Rows that sum up other rows. A word such as Total suggests one, and its numbers decide."""

import re

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.text import numbers_among

_TOTAL = r"(sub-?)?total(s|e|es)?|totaal|(gesamt|zwischen)?summe|(ins)?gesamt"
_AVERAGE = "mean|average|avg|mittelwert"
_BEFORE, _AFTER = r"(\S+ ){0,3}", r"([ :(,-]+[^ :(,-]+){0,4}"
_WORDS = {
    "sum": rf"{_BEFORE}({_TOTAL}|sum|suma|somme){_AFTER}|all|overall",
    "mean": rf"{_BEFORE}({_AVERAGE}){_AFTER}|all|overall",
    "median": "median",
    "low": "min(imum)?",
    "high": "max(imum)?",
    "sd": r"sd|std?\.? ?(dev)?|standard deviation",
    "se": r"sem?|std?\.? ?err(or)?|standard error",
    "variance": "var(iance)?",
    "count": "count|n",
}
_CODES = {"se", "sem", "var", "n"}  # Likelier labels than summaries, unless beside others.
_MEAN = re.compile(rf"(?i)\W*({_AVERAGE})\W*")
_FOOTER_ROWS = 8
_ANY_WORD = rf"^\W*(?i:{'|'.join(_WORDS.values())})\W*$"
_SCOPES = 20  # A subtotal may span this many lesser ones.
_WEAK, _STRONG = 1, 2
_FOOTER_SHARE = 1 / 3  # Of the rows, at most.
_RANGE_SLACK, _TOTAL_SLACK = 0.02, 0.01  # The most of each that rounding can explain.
_FLOAT_SLACK = 1e-9
_CHANCE_ADDENDS = 2  # So few nonzero values can add up to another by chance.
_OUTSIZED_SHARE, _OUTSIZED_ADDENDS = 0.9, 4  # So much of the sum of so many may be a stale total.


def summary_words(cells: pd.DataFrame, is_last: bool) -> pd.Series:
    """Return the word of each row that has one, by position. An unlabelled last row has ''."""
    found = {len(cells) - 1: ""} if is_last and len(cells) and cells.iat[-1, 0] == "" else {}
    words = [pd.Series(found, dtype="str")]
    for _, own in cells.items():
        # Most columns hold only numbers, and their bytes show that at once.
        pieces = (chunk.buffers()[2] for chunk in own.array.__arrow_array__().chunks)
        if any((np.frombuffer(x, np.uint8) | 32).max(initial=0) > ord("e") for x in pieces if x):
            distinct = pc.unique(own.array.__arrow_array__())
            if len(hits := distinct.filter(pc.match_substring_regex(distinct, _ANY_WORD))):
                words.append(own.reset_index(drop=True)[own.isin(hits.to_pylist()).to_numpy()])
    return pd.concat(words).groupby(level=0).last()


class Audit:
    """Adds up blocks of rows. A word with a row that does not add up is one of `labels`."""

    def __init__(self, numeric: list[int], mark: str) -> None:
        self.labels: set[str] = set()
        self._numeric, self._mark = numeric, mark
        self._passed: dict[int, tuple[str, int]] = {}  # By line.
        self._above: dict[int, tuple[str, Array, Array]] = {}  # A first row may sum the rest.
        # Of all the rows, then of those since each total: see `_sums`.
        self._scopes = _sums(np.empty((0, len(numeric))))[:, None]
        self._last_row, self._after_total = 0, False
        self._rows, self._rows_above = 0, dict[int, int]()  # Of data: all, and by passed line.

    def add(self, cells: pd.DataFrame, is_last: bool) -> None:
        columns = [numbers_among(cells[j], self._mark) for j in self._numeric]
        values, start = np.reshape(columns, (len(columns), len(cells))).T, 0
        words, final = summary_words(cells, is_last), len(cells) - 1 if is_last else -1
        is_data = np.ones(len(cells), bool)
        for place, word in words[~words.isin(self.labels) | (words.index == final)].items():
            if word in self.labels and place != final:
                continue
            self._count(values[start:place], cells.index[start:place])
            start, line, row = place, cells.index[place], cells.iloc[place, self._numeric]
            digits = [len(re.sub(rf"^[^{self._mark}]*.?|\D.*", "", str(cell))) for cell in row]
            claim = word, values[place], 0.5 * 0.1 ** np.array(digits)
            strength = self._agreement(*claim, values[:place], is_data[:place])
            says_total = bool(re.search(_TOTAL, word.lower()))
            if says_total and word in list(row):  # It stands in place of a number.
                strength = _STRONG
            if not self._last_row and not self._above and not strength and word:
                self._above[line] = claim
            elif strength == _STRONG or (strength and word and word not in self.labels):
                self._passed[line], self._after_total = (word, strength), True
                self._rows_above[line] = self._rows
            else:
                is_stale = says_total and place == final and self._is_outsized(values[place])
                self._refute(word, line, is_stale)
                continue
            start, is_data[place] = place + 1, False
        self._count(values[start:], cells.index[start:])

    def totals(self) -> dict[int, str]:
        """Return their words by line, once every block has been added."""
        self._scopes = self._scopes[:, :1]
        found = {line: own[0] for line, own in self._above.items() if self._agreement(*own) > _WEAK}
        passed = {
            line: (word, strength)
            for line, (word, strength) in self._passed.items()
            if word not in self.labels or (line > self._last_row and strength == _STRONG)
        }
        if all(word.lower() in _CODES for word, _ in passed.values()):
            return found
        line, (word, _) = max(passed.items())
        is_mean = any(_MEAN.fullmatch(word) for word, _ in passed.values())
        below = self._rows - self._rows_above[line]
        if is_mean and 0 < below <= min(_FOOTER_ROWS, _FOOTER_SHARE * self._rows):
            raise BayesfoundError(
                f"Line {line} is the {word!r} of the rows above it, and the few lines below it "
                "could be data or further summaries. Delete every summary from the file."
            )
        # One row in the midst of the data can agree by chance.
        for line, (word, strength) in passed.items():
            if strength == _STRONG or line > self._last_row or len(passed) > 1:
                found[line] = word
        return found

    def _refute(self, word: str, line: int, is_stale: bool) -> None:
        follows_totals = list(self._passed.values()).count((word, _STRONG)) > 1
        if word not in self.labels and (is_stale or follows_totals):
            raise BayesfoundError(
                f"Line {line} is labelled {word!r} and looks like a total, but does not add up. "
                "Delete it if it is a total, or else give it another label."
            )
        self.labels.add(word)

    def _count(self, values: Array, lines: pd.Index) -> None:
        if not len(lines):
            return
        self._rows += len(lines)
        old, new = self._scopes, _sums(values)[:, None]
        extremes = np.fmin(old[4:5], new[4:5]), np.fmax(old[5:], new[5:])
        scopes = np.concatenate([old[:4] + new[:4], *extremes])
        if self._after_total:
            scopes = np.hstack([scopes[:, :1], scopes[:, 1:][:, -_SCOPES:], new])
        self._scopes, self._last_row, self._after_total = scopes, lines[-1], False

    @np.errstate(all="ignore")
    def _agreement(self, word: str, row: Array, rounding: Array, *near: Array) -> int:
        """`near` is the block's rows so far and a mask of its data, for a median."""
        count, nonzero, total, squares, low, high = self._scopes
        mean, label = total / count, word or "total"
        sd = np.sqrt((squares - total * mean) / (count - 1))
        known = {"sum": total, "mean": mean, "low": low, "high": high, "sd": sd, "count": count}
        named = [key for key, own in _WORDS.items() if re.fullmatch(rf"\W*(?i:{own})\W*", label)]
        known |= {"se": sd / np.sqrt(count), "variance": sd**2}
        if "median" in named and near:
            known["median"] = pd.DataFrame(near[0][near[1]]).median().to_numpy()
        # Each part of a sum was rounded too.
        slack = np.minimum(rounding, _RANGE_SLACK * (high - low)) + _FLOAT_SLACK * abs(row)
        slacks = {"sum": np.maximum(slack, np.minimum(rounding * count, _TOTAL_SLACK * abs(total)))}
        agrees = np.zeros(total.shape, bool)
        for key in known.keys() & named:
            agrees |= abs(row - known[key]) <= slacks.get(key, slack)
        is_sum = "sum" in named and (abs(row - total) <= slacks["sum"]) & (count > 0)
        # A column that never varies, such as a year, shows nothing.
        tells = ~np.isnan(row) & (count > 0) & ((low != row) | (high != row) | (count == 1))
        if "sum" in named:  # A total of measurements is their mean.
            is_mean = tells & (abs(row - mean) <= slack)
            agrees |= is_mean & (is_mean.sum(axis=1, keepdims=True) > 1)
        do_most = bool((2 * (agrees & tells).sum(axis=1) > tells.sum(axis=1)).any())
        is_telling_sum = is_sum & (nonzero > _CHANCE_ADDENDS) & ((row > high) | (row < low))
        if np.any(is_telling_sum) and (word or do_most):
            return _STRONG
        return _WEAK * do_most

    def _is_outsized(self, row: Array) -> bool:
        """Whether it is as large as a total of all the rows, as after some were deleted."""
        _, nonzero, total, _, low, high = self._scopes[:, 0]
        tells = ~np.isnan(row) & (nonzero >= _OUTSIZED_ADDENDS) & (low >= 0) & (low < high)
        return bool(tells.any() and (row >= _OUTSIZED_SHARE * total)[tells].all())


@np.errstate(all="ignore")
def _sums(values: Array) -> Array:
    """Return each column's count, nonzero count, sum, sum of squares, least and greatest."""
    filled = np.where(np.isnan(values), 0, values)
    extremes = (each.reduce(values, initial=np.nan) for each in (np.fmin, np.fmax))
    parts = ~np.isnan(values), filled != 0, filled, filled**2
    return np.array([*(own.sum(axis=0) for own in parts), *extremes])
