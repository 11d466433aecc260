"""Reading a response that is censored or truncated: ``Surv``, ``interval`` and ``truncated``."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.table import Table, level_text, name_rows
from bayesfound.families.base import Family
from bayesfound.families.censored import Censored
from bayesfound.families.truncated import Truncated
from bayesfound.formula.expressions import (
    Call,
    Column,
    Constant,
    Expression,
    columns_in,
    evaluate,
    numbers,
)

_USAGE = {
    "Surv": "Surv(time, event), or with late entry Surv(start, stop, event)",
    "interval": "interval(lo, hi)",
    "truncated": "truncated(y, lower=..., upper=...), with one bound or both",
}


@dataclass(frozen=True, eq=False)
class Limits:
    """What a response's call says of each row, by the roles of its arguments."""

    call: Call
    parts: Mapping[str, Expression]

    @classmethod
    def of(cls, response: Expression) -> Limits | None:
        if not (isinstance(response, Call) and response.function in _USAGE):
            return None
        kind, count = response.function, len(response.arguments) + len(response.keywords)
        roles = {
            "Surv": ["entry", "time", "event"][count < 3 :],
            "interval": ["lo", "hi"],
            "truncated": ["y", "lower", "upper"],
        }[kind]
        parts = dict(zip(roles, response.arguments, strict=False)) | dict(response.keywords)
        is_whole = len(parts) == len(roles) or (kind == "truncated" and "y" in parts and count > 1)
        if len(parts) != count or not is_whole or not parts.keys() <= set(roles):
            raise BayesfoundError(f"Cannot read {response.text}. Write it as {_USAGE[kind]}.")
        return cls(response, {k: x for k, x in parts.items() if x != Constant("None", None)})

    @property
    def is_truncation(self) -> bool:
        return self.call.function == "truncated"

    @property
    def value(self) -> Expression:
        """What is predicted."""
        return self.parts.get("y") or self.parts.get("time") or Column(self.call.text)

    @property
    def end_columns(self) -> tuple[str, ...]:
        """The columns in which a missing or infinite value is an open end."""
        return columns_in(self.call) if self.call.function == "interval" else ()

    @property
    def bound_columns(self) -> tuple[str, ...]:
        """The columns that predictions stay within."""
        return columns_in(*(self.parts[x] for x in ("lower", "upper") if x in self.parts))

    def wrapped(self, family: Family) -> Family:
        if not family.has_tails:
            raise BayesfoundError(
                f"{self.call.function}() needs a distribution function with derivatives, which "
                f"the {family.name} family lacks. Use another, such as 'gaussian', 'weibull' or "
                "'poisson'."
            )
        if self.is_truncation:
            return Truncated(family, modelled=family.modelled)
        return Censored(family, "lo" in self.parts, "entry" in self.parts, modelled=family.modelled)

    def observed(self, table: Table, family: Family) -> Array:
        """Return each row's response, or if it is in an interval, some response there."""
        if "lo" not in self.parts:
            return numbers(self.value, table)
        lower, upper = self._interval(table)
        if family.is_continuous:
            lower, upper = np.clip([lower, upper], *family.ends)
            is_bounded = np.isfinite(lower) & np.isfinite(upper)
            one_end = np.where(np.isfinite(lower), lower, upper)
            with np.errstate(invalid="ignore"):
                return np.where(
                    is_bounded,
                    (lower + upper) / 2,
                    np.where(family.is_below(one_end), 1.0, one_end),
                )
        return np.where(np.isfinite(upper), np.floor(upper), np.maximum(np.floor(lower), 0))

    def bounds(self, table: Table) -> dict[str, Array]:
        """Return a truncation's `lower` and `upper`."""
        if not self.is_truncation:
            return {}
        ends = {"lower": -np.inf, "upper": np.inf}
        found = {
            x: self._numbers(x, table) if x in self.parts else np.full(len(table), end)
            for x, end in ends.items()
        }
        self._require(found["lower"] <= found["upper"], table, "its lower bound is above its upper")
        return found

    def censoring(self, table: Table, observed: Array) -> dict[str, Array]:
        """Check the rows, and return a censored response's `from`, `to` and any `entry`."""
        if self.is_truncation:
            lower, upper = self.bounds(table).values()
            is_inside = (observed >= lower) & (observed <= upper)
            self._require(
                is_inside, table, "the response is outside its bounds, which are inclusive"
            )
            return {}
        if "lo" in self.parts:
            return dict(zip(("from", "to"), self._interval(table), strict=True))
        event, text = evaluate(self.parts["event"], table), self.parts["event"].text
        is_labelled = isinstance(event, pd.Categorical)
        if is_labelled or not np.isin(event, (0, 1)).all():
            example = repr(event.categories[0]) if is_labelled else level_text(np.max(event))
            raise BayesfoundError(
                f"In {self.call.text}, {text} must be 1 or True for an event, and 0 or False for "
                f"a censored time. Say which value is the event, as in Surv({self.value.text}, "
                f"{text} == {example})."
            )
        found = {"from": observed, "to": np.where(event, observed, np.inf)}
        if "entry" in self.parts:
            found["entry"] = self._numbers("entry", table)
            self._require(found["entry"] < observed, table, "its start is not before its stop")
        return found

    def _interval(self, table: Table) -> tuple[Array, Array]:
        lower, upper = self._numbers("lo", table), self._numbers("hi", table)
        lower, upper = (
            np.where(np.isnan(lower), -np.inf, lower),
            np.where(np.isnan(upper), np.inf, upper),
        )
        is_valid = (lower <= upper) & (np.isfinite(lower) | np.isfinite(upper))
        self._require(is_valid, table, "its lower end is above its upper, or both are open")
        return lower, upper

    def _numbers(self, role: str, table: Table) -> Array:
        """Unlike any other values, these may be infinite."""
        if isinstance(values := evaluate(self.parts[role], table), pd.Categorical | str):
            return numbers(self.parts[role], table)
        return np.broadcast_to(np.asarray(values, float), len(table))

    def _require(self, is_valid: Array, table: Table, fault: str) -> None:
        if not is_valid.all():
            rows = name_rows(table.index, ~is_valid)
            raise BayesfoundError(
                f"{self.call.text} cannot be used in {rows}: {fault}. Correct those rows."
            )
