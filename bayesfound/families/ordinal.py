"""Ordered classes: P(y ≤ j) = F(cutⱼ − η).

The engines see an intercept in η, a cut at 0 among the commonest classes, and the positive gaps
between the cuts. Summaries show the cuts of a predictor with no intercept.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.errors import BayesfoundError
from bayesfound.base.records import record
from bayesfound.data.table import level_text
from bayesfound.families.base import FAMILY_FIELDS, Family, Means, Parameter, Values
from bayesfound.families.density import Density
from bayesfound.families.links import PROBABILITY_LINKS
from bayesfound.families.tails import LOGISTIC, MINIMUM, NORMAL, log_between, open_ended
from bayesfound.priors.scalar import half_t

_STANDARDS = {"logit": LOGISTIC, "probit": NORMAL, "cloglog": MINIMUM}
_WIDEST_GAP = 30.0  # Where that of a first or last class with no rows ends up.


@record("family/ordinal", f"{FAMILY_FIELDS} levels count anchor")
@dataclass(frozen=True)
class Ordinal(Family):
    """`levels` lists the classes from the lowest up. Numbers and ordered categoricals need none."""

    # Compiled code serves any labels.
    levels: Sequence[Any] | None = field(default=None, compare=False)
    count: int = field(default=0, kw_only=True, repr=False)
    anchor: int = field(default=0, kw_only=True, repr=False)  # The cut that is at 0.

    name = "ordinal"
    links = PROBABILITY_LINKS
    response = "class"
    has_baseline = True
    has_information = is_orthogonal = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.levels is not None:
            is_listed = pd.api.types.is_list_like(self.levels, allow_sets=False)
            levels = tuple(map(level_text, self.levels)) if is_listed else ()
            if len(set(levels)) < max(len(levels), 2):
                raise BayesfoundError(
                    "levels lists two or more different classes in order, as in "
                    "bf.Ordinal(['low', 'mid', 'high'])."
                )
            object.__setattr__(self, "levels", levels)
        gaps = [
            Parameter(f"gap[{x}]", half_t(1.0), limit=_WIDEST_GAP)
            for x in (self.levels or ())[1:-1]
        ]
        object.__setattr__(self, "parameters", tuple(gaps))

    def declared_classes(self) -> Sequence[object] | None:
        return self.levels

    def with_classes(self, labels: Sequence[str], shares: Array) -> Family:
        anchor = int(abs(np.cumsum(shares)[:-1] - 0.5).argmin())
        return replace(self, levels=labels, count=len(labels), anchor=anchor)

    @property
    def threshold_names(self) -> list[str]:
        return [f"cut[{low}|{high}]" for low, high in pairwise(self.levels or ())]

    def thresholds(self, intercept: AnyArray, free: AnyArray) -> AnyArray:
        cuts = self._cuts(self.unpack([0], free)[1])
        return namespace(intercept).stack([cut - intercept for cut in cuts], axis=-1)

    def centres(self, means: Means) -> list[float]:
        below = np.clip(means.classes[: self.anchor + 1].sum(), 0.01, 0.99)
        return [-_STANDARDS[self.link].quantile(below) - means.offset]

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        standard, cuts = _STANDARDS[self.link], self._cuts(values)

        def log_prob(y: AnyArray) -> AnyArray:
            lower = upper = cuts[0]
            for j, cut in enumerate(cuts[1:], 1):
                lower, upper = jnp.where(y > j, cut, lower), jnp.where(y >= j, cut, upper)
            return log_between(
                open_ended(standard.log_tails(lower - eta), y == 0, False),
                open_ended(standard.log_tails(upper - eta), False, y == len(cuts)),
            )

        def draw(key: Any, shape: tuple[int, ...]) -> AnyArray:
            return self._class_at(jax.random.uniform(key, shape), eta, values)

        return Density((eta, values, precision), log_prob, draw)

    def mean(self, eta: AnyArray, values: Values, precision: AnyArray = 1.0) -> AnyArray:
        """Return every class's probability, along a new first axis."""
        xp, standard = namespace(eta), _STANDARDS[self.link]
        with np.errstate(all="ignore"):
            below = xp.stack([standard.cdf(cut - eta) for cut in self._cuts(values)])
        return xp.diff(below, axis=0, prepend=0.0, append=1.0)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return sum(chance * (j <= y) for j, chance in enumerate(self.mean(eta, values)))  # type: ignore[return-value]

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self._class_at(rng.random(len(eta)), eta, values)

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return 1 + 0 * eta

    def _cuts(self, values: Values) -> list[AnyArray]:
        cuts = list(accumulate((values[each.name] for each in self.parameters), initial=0.0))
        return [cut - cuts[self.anchor] for cut in cuts]

    def _class_at(self, share: AnyArray, eta: AnyArray, values: Values) -> AnyArray:
        latent = eta + _STANDARDS[self.link].quantile(share)
        return sum(1 * (latent > cut) for cut in self._cuts(values))
