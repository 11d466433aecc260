"""What a prediction is of: the mean, a quantile and so on, or another parameter."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice, require_share
from bayesfound.data.table import Table
from bayesfound.families.base import Values
from bayesfound.families.links import LINKS, Link
from bayesfound.formula.expressions import Column
from bayesfound.model.latent_model import LatentModel
from bayesfound.results.prediction.back_transform import BackTransform

AVERAGED_KINDS = "mean", "link", "response", "quantile", "survival"
KINDS = *AVERAGED_KINDS, "observation"
_OF_THE_NOISE = "response", "quantile", "survival"
_DIFFERENCE = 1e-5  # In the predictor's units.
_NARROW = 0.1  # The quantile of the rows' noise that a rule of integration must resolve.
_MIDDLE = 0.31, 0.69  # The quantiles that are one sd apart in a normal.


@dataclass(frozen=True, eq=False)
class Quantity:
    model: LatentModel
    kind: str
    parameter: str | None = None
    q: float | None = None
    time: float | None = None
    # A mean that is not the inverse link of η depends on these too. `at` gives them.
    hyperparameters: Array | None = None
    table: Table | None = None

    def __post_init__(self) -> None:
        require_choice("kind", self.kind, KINDS)
        response, family, kind = self.model.response, self.model.family, self.kind
        if self.parameter is not None and self.parameter not in family.modelled:
            raise BayesfoundError(
                f"parameter={self.parameter!r} has no formula of its own. "
                + (
                    f"Use {listing(family.modelled)}."
                    if family.modelled
                    else "See summary() for it."
                )
            )
        if self.parameter and kind not in ("mean", "link"):
            raise BayesfoundError(f"A parameter has no {kind}. Use kind='mean' or 'link'.")
        for name, owner, example in (("q", "quantile", 0.5), ("time", "survival", 365)):
            if (getattr(self, name) is None) == (kind == owner):
                raise BayesfoundError(
                    f"kind={owner!r} and {name}= go together, as in kind={owner!r}, "
                    f"{name}={example}."
                )
        if kind in ("observation", "quantile", "survival"):
            family.require_probabilities("new observations" if kind == "observation" else kind)
        if kind in ("quantile", "survival") and self.classes is not None:
            raise BayesfoundError(
                f"Classes have no order, and so no {kind}. Use kind='mean'."
                if family.is_by_class
                else f"Classes have no {kind}. Add up the probabilities of kind='mean'."
            )
        if self.q is not None:
            require_share("q", self.q)
        if self.time is not None and not (isinstance(self.time, Real) and np.isfinite(self.time)):
            raise BayesfoundError(
                f"time must be a value of {response.value.text}, not {self.time!r}."
            )
        if kind == "response" and (response.classes or isinstance(response.value, Column)):
            object.__setattr__(self, "kind", "mean")

    @cached_property
    def back_transform(self) -> BackTransform:
        return BackTransform.of(self.model.response.value)

    @property
    def title(self) -> str:
        response, text = self.model.response, self.model.response.value.text
        if self.kind == "survival":
            return f"probability that {text} > {self.time:g}"
        if self.kind == "quantile":
            return f"{self.q:g} quantile of {text}"
        text = self.back_transform.text if self.kind == "response" else text
        name = self.parameter or ("probability" if response.classes or response.trials else "mean")
        if response.classes and self.classes is None and not self.parameter:
            text += f" = {response.classes.values[1]}"
        link = replace(self, kind="mean").link_name
        return f"{name} of {text}" + f" on the {link} scale" * (
            self.kind == "link" and link != "identity"
        )

    @property
    def classes(self) -> pd.Index | None:
        """The classes, if there is a value for each."""
        is_single = self.kind == "link" and not self.model.family.is_by_class
        return None if is_single else self.model.response.many_classes

    @property
    def predictor(self) -> int:
        """Which predictor it is a function of, unless it has classes."""
        return [each.parameter for each in self.model.predictors].index(self.parameter or "")

    @property
    def link_name(self) -> str:
        """The scale on which it is about linear in η, and has no bounds."""
        family = self.model.family
        if self.kind == "response":
            own = self.back_transform
            return "log" if own.function == "exp" and own.shift == 0 < own.scale else "identity"
        if self.kind == "survival":
            return "logit"
        if self.kind == "link" or self.is_stepped:
            return "identity"
        return family.link_of(self.parameter) if self.parameter else family.scale_name

    @property
    def link(self) -> Link:
        return LINKS[self.link_name]

    @property
    def is_linked(self) -> bool:
        """Whether it is a function of its own predictors alone."""
        if self.kind in _OF_THE_NOISE:
            return False
        return self.kind == "link" or bool(self.parameter) or self.model.family.is_mean_linked

    @property
    def reads_parameters(self) -> bool:
        """Whether the uncertainty of the family's parameters counts, as for a quantile."""
        if self.kind in _OF_THE_NOISE:
            return True
        return self.kind == "mean" and not (self.is_linked or self.model.family.is_orthogonal)

    @property
    def needs_noise(self) -> bool:
        """Whether it depends on the rows' precisions, and on all of the family's parameters."""
        return self.kind == "observation" or not self.is_linked

    def at(self, hyperparameters: Array, table: Table) -> Quantity:
        """Return it for these rows, and hyperparameters of shape (any,) or (any, draws)."""
        return (
            self if self.is_linked else replace(self, hyperparameters=hyperparameters, table=table)
        )

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear function of the predictors."""
        return self.is_linked and self.link in (LINKS["identity"], LINKS["margin"])

    @property
    def is_exponential(self) -> bool:
        """Whether it grows as exp η."""
        if self.kind == "response":
            return self.back_transform.function == "exp" or self.model.family.scale_name == "log"
        return (
            self.model.family.scale_name == "log"
            if self.kind == "quantile"
            else self.link_name == "log"
        )

    @property
    def is_stepped(self) -> bool:
        """Whether it moves in whole numbers, and so has no derivative."""
        return self.kind == "quantile" and not self.model.family.is_continuous

    @property
    def may_run_wild(self) -> bool:
        """Whether a mean far from its draws' middle shows a heavy tail, and not mere steps."""
        return self.is_exponential and not self.is_stepped

    @property
    def exponent(self) -> float | None:
        """c, if it is a constant plus a multiple of exp(c·η)."""
        if self.kind == "response":
            is_plain = self.back_transform.function == "exp" and self.model.family.is_additive
            return self.back_transform.rate if is_plain else None
        is_plain = self.kind != "quantile" and (self.is_linked or self.model.family.is_proportional)
        return 1.0 if self.is_exponential and is_plain else None

    @property
    def ignores_groups(self) -> bool:
        """Groups add nothing to a linear mean. An inverse has none, and its median stands in."""
        is_inverse = self.model.family.link == "inverse" and not self.parameter
        return self.is_linear or is_inverse

    def bend(self, predictors: Array) -> float:
        """Return the least change of η over which its slope changes much, in some typical rows."""
        family = self.model.family
        link = LINKS[family.link_of(self.parameter) if self.parameter else family.scale_name]
        usual = 1.0 if link.is_unitless else np.inf
        if self.kind != "survival" and (
            link.is_unitless or self.is_linked or family.is_proportional
        ):
            return usual
        eta, values, precision = self._arguments(predictors)
        trials = 1 if family.is_continuous else precision
        with np.errstate(all="ignore"):
            if self.kind == "survival":
                ends = (family.quantile(q, eta, values, precision) / trials for q in _MIDDLE)
                gaps = -np.subtract(*map(link.forward, ends))
            else:
                gaps = np.sqrt(family.moments(eta, values, precision)[1])
        gaps = gaps[(gaps > 0) & np.isfinite(gaps)]
        return min(usual, np.quantile(gaps, _NARROW)) if len(gaps) else usual

    def lacks_moments(self, predictor: int) -> bool:
        """Whether integrating over this predictor's group effects may leave it no mean or sd.

        Under a log link that gives exp(τ²/2), and τ's posterior has a heavier tail than that.
        """
        if self.needs_noise and (name := self.model.predictors[predictor].parameter):
            return self.kind != "survival" and self.model.family.link_of(name) == "log"
        return self.is_exponential and predictor == self.predictor

    @property
    def unused(self) -> list[str]:
        """The labels of the terms that it does not depend on."""
        return [
            each.named(label)
            for each in (() if self.needs_noise else self.model.predictors)
            if each.parameter != (self.parameter or "")
            for label in each.design.labels
        ]

    def of(self, predictors: Array) -> Array:
        """Map predictors (K, ...) to the mean or the link, of shape (classes or 1, ...)."""
        if not self.is_linked:
            family, (eta, values, precision) = self.model.family, self._arguments(predictors)
            if self.q is not None:
                return family.quantile(float(self.q), eta, values, precision)[None]
            if self.time is not None:
                return family.survival(float(self.time), eta, values, precision)[None]
            if self.kind == "response":
                return self.back_transform.mean(family, eta, values, precision)[None]
            mean = family.mean(eta, values, precision)
            if self.classes is not None:
                return mean
            return (mean / precision if self.model.response.trials else mean)[None]
        if self.classes is None:
            return self.link.inverse(predictors[self.predictor])[None]
        if self.kind == "link":
            return np.concatenate([np.zeros_like(predictors[:1]), predictors])
        return self.model.family.inverse_link(predictors)

    def _arguments(self, predictors: Array) -> tuple[Array, Values, Array]:
        assert self.hyperparameters is not None
        assert self.table is not None
        return self.model.response.arguments(self.table, predictors, self.hyperparameters)

    def slope(self, eta: Array) -> Array:
        """Return the size of its derivative in its only predictor."""
        if self.is_linked:
            return self.link.slope(eta)
        step = _DIFFERENCE * self.model.predictors[0].spread
        return abs(self.of(eta[None] + step) - self.of(eta[None] - step))[0] / (2 * step)

    def moved(self, values: Array, start: tuple[Array, Any], end: tuple[Array, Any]) -> Array:
        """Apply the change that takes `start` to `end`, on a scale that keeps values in range.

        Each is a value and a first-order change of it.
        """
        is_simplex = self.classes is not None and self.kind != "link"
        link = LINKS["log"] if is_simplex else self.link

        def on_scale(value: Array, change: Any) -> Array:
            level = link.forward(value)
            return level + (link.forward(value + _DIFFERENCE * change) - level) / _DIFFERENCE

        with np.errstate(divide="ignore", invalid="ignore"):
            step = np.nan_to_num(on_scale(*end) - on_scale(*start), posinf=0, neginf=0)
            result = link.inverse(link.forward(values) + step)
        result = np.where(np.isnan(result), values, result)  # A mean of ones may round above 1.
        return result / result.sum(axis=0) if is_simplex else result
