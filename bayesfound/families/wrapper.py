"""What a family that changes another has in common with it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.families.base import FAMILY_FIELDS, Family, Means, Tails, Values
from bayesfound.families.tails import log_between, open_ended

WRAPPER_FIELDS = f"{FAMILY_FIELDS} base"
_SHARED = (
    "name links parameters support response dispersion transform ends has_zeros has_scale "
    "is_proportional has_baseline inputs"
)


@dataclass(frozen=True)
class Wrapper(Family):
    """It has the traits of its `base`, but for those that `changes` returns."""

    base: Family

    is_orthogonal = False

    def __post_init__(self) -> None:
        if self.link in self.base.links:
            object.__setattr__(self, "base", replace(self.base, link=self.link))
        traits = {name: getattr(self.base, name) for name in _SHARED.split()} | self.changes()
        if not self.link and self.base.link in traits["links"]:
            traits["link"] = self.base.link
        for name, value in traits.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    @abstractmethod
    def changes(self) -> dict[str, Any]: ...

    @property
    def is_log_concave(self) -> bool:
        return self.base.is_log_concave and not self.modelled

    def allows(self, observed: Array, precision: Array) -> Array:
        return self.base.allows(observed, precision)

    def constants(self, observed: Array, is_exact: Array) -> dict[str, float]:
        return self.base.constants(observed, is_exact)

    def centres(self, means: Means) -> Sequence[float]:
        return self.base.centres(means) if self.link == self.base.link else super().centres(means)

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return self.base.information(eta, values, precision)

    def linked(self, observed: Array, precision: Array) -> Array:
        return (
            super().linked(observed, precision)
            if self.has_zeros
            else self.base.linked(observed, precision)
        )

    def log_probability(
        self, lower: AnyArray, upper: AnyArray, inside: AnyArray, at: tuple[Any, ...]
    ) -> AnyArray:
        """Return the base's log P(lower < Y ≤ upper). `inside` is a possible response."""
        return log_between(self.tails_at(lower, inside, at), self.tails_at(upper, inside, at))

    def tails_at(self, y: AnyArray, inside: AnyArray, at: tuple[Any, ...]) -> Tails:
        """Return the base's tails at any number, even an infinite one."""
        y = y if self.is_continuous else jnp.floor(y)
        is_below, is_above = self.is_below(y), y >= self.ends[1]
        tails = self.base.log_tails(jnp.where(is_below | is_above, inside, y), *at)
        return open_ended(tails, is_below, is_above)
