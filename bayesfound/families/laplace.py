"""Laplace noise, with density ∝ exp(−|y − μ|/σ), whose mode has the least absolute error."""

from dataclasses import dataclass

from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS
from bayesfound.families.quantile import Quantile


@record("family/laplace", f"{FAMILY_FIELDS} q sandwich is_rounded")
@dataclass(frozen=True)
class Laplace(Quantile):
    q: float = 0.5

    name = "laplace"
    is_believed = True

    @property
    def title(self) -> str:
        return self.name

    @property
    def kink(self) -> tuple[float, float]:
        return -1.0, 1.0
