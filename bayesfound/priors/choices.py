"""The user's choices of prior, checked and matched with the model's names."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jax.tree_util import Partial

from bayesfound.base.errors import BayesfoundError
from bayesfound.base.names import resolve
from bayesfound.priors.scalar import (
    CORRELATION,
    DEFAULT,
    FLAT,
    FLAT_SCALE,
    POSITIVE,
    Half,
    Jeffreys,
    Prior,
    SymmetricBeta,
    above_zero,
    as_given,
    between,
    fixed_at,
    uniform,
)

_SYMMETRIC = (dist.Cauchy, dist.Laplace, dist.Logistic, dist.Normal, dist.StudentT)
_JEFFREYS = Partial(Jeffreys)


class PriorChoices:
    """The `priors` argument, matched with the model's names."""

    def __init__(self, priors: object, known: Mapping[str, str]) -> None:
        if isinstance(priors, str):
            priors = {"*": priors}
        if not isinstance(priors, Mapping | None):
            raise BayesfoundError(
                "priors must be 'flat' or a dict, such as {'x': Normal(0, 1), 'sigma': 'jeffreys'}."
            )
        given = dict(priors or {})
        self._shared: dict[int, Prior] = {}
        self._rest = given.pop("*", None)
        self._named = {resolve(name, known, "priors"): choice for name, choice in given.items()}
        self._spell: Callable[[str], Sequence[str]] = lambda name: [name]

    def spelled(self, spell: Callable[[str], Sequence[str]]) -> PriorChoices:
        """Return a view that looks each name up under these spellings, as a predictor needs."""
        view = copy.copy(self)
        view._spell = spell
        return view

    def names(self, *labels: str) -> bool:
        return any(name in self._named for label in labels for name in self._spell(label))

    def for_coefficient(self, name: str, *terms: str) -> Prior:
        """Return the prior given for this name, else for its term, else for the rest."""
        choice = self._choice(name, *terms)
        if choice is None:
            return DEFAULT
        if _is_word(choice, "flat") or (
            _is_word(choice, "jeffreys") and not self.names(name, *terms)
        ):
            return FLAT
        # One `Prior` for all that share a distribution, so that they are evaluated together.
        if id(choice) not in self._shared:
            self._shared[id(choice)] = _given(name, choice, is_scale=False)
        return self._shared[id(choice)]

    def for_basis(self) -> Prior:
        """Return the prior of a smooth's unpenalised part, which has no name or units."""
        return FLAT if _is_word(self._rest, "flat", "jeffreys") else DEFAULT

    def for_scale(self, default: Prior, name: str, *terms: str) -> Prior:
        choice = self._choice(name, *terms)
        if choice is None:
            return default
        if _is_word(choice, "flat"):
            return FLAT_SCALE
        if _is_word(choice, "jeffreys"):
            if terms:
                raise BayesfoundError(
                    f"A 'jeffreys' prior on the scale of {terms[0]} gives an improper posterior. "
                    "Give it 'flat' or a distribution."
                )
            return Prior("jeffreys", "jeffreys", _JEFFREYS, bounds=POSITIVE)
        return _given(name, choice, is_scale=True)

    def for_correlation(self, effects: int, column: int, *names: str) -> Prior:
        """Return the prior of a partial correlation in this column; by default LKJ(2)."""
        is_named = self.names(*names)
        choice = self._choice(*names) if is_named or _is_word(self._rest, "flat") else None
        if _is_word(choice, "flat"):
            return Prior("default", "uniform", Partial(SymmetricBeta, 1.0), bounds=CORRELATION)
        if choice is None or isinstance(choice, dist.LKJ | dist.LKJCholesky):
            eta = 2.0 if choice is None else float(np.asarray(choice.concentration))
            build = Partial(SymmetricBeta, eta + (effects - 2 - column) / 2)
            kind: Any = "given" if is_named else "default"
            return Prior(kind, f"LKJ({eta:g})", build, bounds=CORRELATION)
        if effects == 2 and isinstance(choice, Real) and -1 < float(choice) < 1:
            return _given(names[0], choice, is_scale=False)
        raise BayesfoundError(
            f"The prior of {names[0]} must be an LKJ distribution, 'flat', or for two effects a "
            "number between -1 and 1."
        )

    def for_bounded(self, default: Prior, name: str) -> Prior:
        """Return the prior of a parameter that lies within the default's bounds, as ρ does."""
        (lower, upper), is_named = default.bounds, self.names(name)
        choice = self._choice(name) if is_named or _is_word(self._rest, "flat") else None
        if choice is None:
            return default
        if _is_word(choice, "flat"):
            return uniform(lower, upper)
        prior = _given(name, choice, is_scale=False)
        if lower < prior.value < upper or lower <= prior.bounds[0] < prior.bounds[1] <= upper:
            return prior
        if prior.kind == "given" and isinstance(choice, _SYMMETRIC):
            text, build = f"{prior.text}, within its bounds", Partial(between, choice, lower, upper)
            return Prior("given", text, build, bounds=default.bounds)
        raise BayesfoundError(
            f"{name} lies between {lower:g} and {upper:g}, and its prior, {prior.text}, does not. "
            "Use one within those bounds, such as Beta(2, 2)."
        )

    def _choice(self, *names: str) -> object:
        spellings = (spelling for name in names for spelling in self._spell(name))
        return next((self._named[name] for name in spellings if name in self._named), self._rest)


def flat_names(priors: object) -> list[str]:
    """Return the names that the `priors` argument makes flat, before they can be checked."""
    given = priors if isinstance(priors, Mapping) else {"*": priors}
    return [str(name) for name, choice in given.items() if _is_word(choice, "flat", "jeffreys")]


def _is_word(choice: object, *words: str) -> bool:
    if isinstance(choice, dist.ImproperUniform) and _bounds(choice)[0] == -math.inf:
        choice = "flat"
    return isinstance(choice, str) and choice.lower() in words


def _bounds(distribution: dist.Distribution) -> tuple[float, float]:
    support = getattr(distribution.support, "base_constraint", distribution.support)
    lower, upper = (getattr(support, f"{end}_bound", None) for end in ("lower", "upper"))
    return -math.inf if lower is None else float(lower), math.inf if upper is None else float(upper)


def _given(name: str, choice: object, is_scale: bool) -> Prior:
    if isinstance(choice, Real) and not isinstance(choice, bool):
        value = float(choice)
        if not math.isfinite(value) or (is_scale and value <= 0):
            raise BayesfoundError(
                f"{name} cannot be fixed at {value}. Use a finite{' positive' * is_scale} number."
            )
        return fixed_at(value)
    if not isinstance(choice, dist.Distribution) or isinstance(choice, dist.ImproperUniform):
        raise BayesfoundError(
            f"The prior of {name} is {choice!r}. Use a proper NumPyro distribution, 'flat', a "
            "number that fixes it, or 'jeffreys' for sigma."
        )
    if choice.shape() != () or choice.is_discrete or isinstance(choice, dist.Delta):
        raise BayesfoundError(
            f"The prior of {name} must be a continuous distribution of one number. "
            "Name each coefficient to give it its own, or give a number to fix it."
        )
    bounds, text = _bounds(choice), describe_distribution(choice)
    if not is_scale or bounds[0] >= 0:
        is_normal = type(choice) is dist.Normal
        normal = (float(choice.loc), float(choice.scale)) if is_normal else None  # type: ignore[attr-defined]
        return Prior(
            "given",
            text,
            Partial(as_given, choice),
            bounds=bounds,
            centre=_centre(choice),
            normal=normal,
        )
    if not isinstance(choice, _SYMMETRIC):
        raise BayesfoundError(
            f"The prior of {name}, {text}, allows negative values. Use one on the positive "
            "numbers, such as HalfNormal."
        )
    restrict = Half if float(choice.loc) == 0 else above_zero
    return Prior("given", f"{text}, above 0", Partial(restrict, choice), bounds=POSITIVE)


def _centre(distribution: dist.Distribution) -> float:
    try:
        centre = float(
            distribution.loc if isinstance(distribution, _SYMMETRIC) else distribution.mean
        )
    except NotImplementedError:
        centre = math.nan
    return float(np.clip(centre if math.isfinite(centre) else 0, *_bounds(distribution)))


def describe_distribution(distribution: dist.Distribution) -> str:
    base = getattr(distribution, "base_dist", None)
    values = [
        f"{name}=…" if np.ndim(v) or isinstance(v, jax.core.Tracer) else f"{name}={float(v):.4g}"
        for name, v in distribution.get_args().items()
    ]
    if base is not None and type(distribution).__name__.endswith("Distribution"):
        values.insert(0, describe_distribution(base))
    return f"{type(distribution).__name__}({', '.join(values)})"
