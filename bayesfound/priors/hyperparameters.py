"""The parameters that are not coefficients, and their unconstrained coordinates θ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.priors.scalar import POSITIVE, Prior, Support


@record(
    "hyperparameter", "name prior typical kind label gain power lam limit is_flat_at_mode support"
)
@dataclass(frozen=True, eq=False)
class Hyperparameter:
    """A scale, a correlation or a parameter of the family, sampled at the program's site `name`.

    A penalty's scale is `gain`·(φ/λ)^`power`, and has no prior if `lam` gives λ. A summary shows
    it as ``kind[label]``. Searches start at its `typical` value.
    """

    name: str
    prior: Prior | None
    typical: float
    kind: str = ""
    label: str = ""
    gain: float = math.nan
    power: float = 0.5
    lam: float | None = None
    limit: float = math.inf
    is_flat_at_mode: bool = False  # Whether `map()` leaves its prior out.
    support: Support = POSITIVE

    @classmethod
    def of(cls, kind: str, label: str, prior: Prior | None, typical: float) -> Hyperparameter:
        return cls(f"{kind}[{label}]", prior, typical, kind, label)

    @property
    def shown(self) -> str:
        return f"{self.kind}[{self.label}]" if self.kind else self.name

    def at(self, lam: AnyArray, dispersion: AnyArray) -> AnyArray:
        return self.gain / lam**self.power * dispersion**self.power

    @property
    def is_learned(self) -> bool:
        return self.prior is not None and self.prior.kind != "fixed"


class Supports(NamedTuple):
    """On the last axis, a positive value is exp θ, and a bounded one `centre` + `half`·tanh θ."""

    is_bounded: AnyArray
    centre: AnyArray
    half: AnyArray

    @classmethod
    def of(cls, supports: Sequence[Support]) -> Supports:
        lower, upper = np.reshape(supports, (-1, 2)).T
        is_bounded = np.isfinite(upper)
        upper = np.where(is_bounded, upper, 2)
        return cls(is_bounded, (lower + upper) / 2, (upper - lower) / 2)

    def take(self, places: Array) -> Supports:
        return Supports(*(each[places] for each in self))

    def constrained(self, free: AnyArray) -> AnyArray:
        xp = namespace(free)
        with np.errstate(over="ignore"):
            if isinstance(self.is_bounded, np.ndarray) and not self.is_bounded.any():
                return xp.exp(free)  # Less for the compiler to do.
            return xp.where(self.is_bounded, self.centre + self.half * xp.tanh(free), xp.exp(free))

    def unconstrained(self, values: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            bounded = np.arctanh((values - self.centre) / self.half)
            return np.where(self.is_bounded, bounded, np.log(values))

    def log_jacobian(self, free: AnyArray) -> AnyArray:
        xp = namespace(free)
        bounded = xp.log(4 * self.half) - 2 * xp.logaddexp(free, -free)
        return xp.where(self.is_bounded, bounded, free)

    def slopes(self, values: Array) -> tuple[Array, Array]:
        """Return d value/dθ, and the derivative of its log."""
        tanh = self.is_bounded * (values - self.centre) / self.half
        rate = np.where(self.is_bounded, self.half * (1 - tanh**2), values)
        return rate, np.where(self.is_bounded, -2 * tanh, 1)
