"""`bf.Family`: any NumPyro distribution as a family."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import Distribution, constraints

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, require_choice
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Parameter, Tails, Values
from bayesfound.families.evaluation import on_arrays
from bayesfound.families.links import LINKS
from bayesfound.families.quantile_search import continuous_quantile, summed_cdf
from bayesfound.priors.scalar import bounded_normal, default_prior, uniform

_LINKS = "identity", "log", "logit", "probit", "cloglog"
_OTHER_LINKS = {
    "log": Parameter("", default_prior(dist.LogNormal, 0.0, 4.0)),
    "logit": Parameter("", uniform(0.0, 1.0), 0.5, link="logit"),
    "identity": Parameter("", bounded_normal(1.0, 1.0), 0.0, link="identity"),
}
_TRIAL_PREDICTORS = 0.0, 30.0, -30.0  # A support may move with the parameters.
_SIMULATED = 200  # Draws that stand for a distribution function that NumPyro lacks.
_supplied: ContextVar[Any] = ContextVar("supplied", default=None)


@dataclass(frozen=True)
class Custom(Family):
    """`named` has each argument of `function`, with its link. The first has the main formula."""

    function: Callable[..., Distribution]
    named: tuple[tuple[str, str], ...]

    has_scale = has_information = is_orthogonal = is_proportional = False

    def __post_init__(self) -> None:
        (_, link), *others = self.named
        trial = self._trial(0.0)
        traits = {
            "name": type(trial).__name__,
            "links": (link,),
            "parameters": tuple(replace(_OTHER_LINKS[own], name=name) for name, own in others),
            "response": "count" if trial.is_discrete else "number",
            "ends": (0 if trial.is_discrete else _end(trial.support), np.inf),
            "support": f"values in its support, {trial.support}",
        }
        for name, value in traits.items():
            object.__setattr__(self, name, value)
        super().__post_init__()

    @property
    def is_log_concave(self) -> bool:
        return False

    @property
    def always_modelled(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.parameters if each.link == "identity")

    def allows(self, observed: Array, precision: Array) -> Array:
        with jax.enable_x64(True):
            return np.any([self._trial(x).support(observed) for x in _TRIAL_PREDICTORS], axis=0)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        (_, link), *others = self.named
        arguments = jnp.broadcast_arrays(LINKS[link].inverse(eta), *(values[x] for x, _ in others))
        with numpyro.validation_enabled(False):
            found = self.function(**dict(zip(dict(self.named), arguments, strict=True)))
        found._validate_args = False
        return found

    @property
    def has_tails(self) -> bool:
        return self._gives(lambda x: jax.grad(lambda at: self._trial(at).cdf(1.0))(x))

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        below = jnp.clip(self.distribution(eta, values, precision).cdf(y), 1e-300, 1 - 1e-16)
        return jnp.log(below), jnp.log1p(-below)

    def cdf(self, y: Array, eta: Array, values: Values, precision: AnyArray) -> Array:
        if self._gives(lambda x: self._trial(x).cdf(1.0)):
            return super().cdf(y, eta, values, precision)
        if self.is_counted:
            return summed_cdf(self, y, eta, values, precision)
        return on_arrays(_share_below, self, eta, values, precision, y)

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        if self.is_counted or self._gives(lambda x: self._trial(x).icdf(0.5)):
            return super().quantile(q, eta, values, precision)
        self._require_cdf()
        return continuous_quantile(self, q, eta, values, precision)

    def survival(self, time: float, eta: Array, values: Values, precision: AnyArray) -> Array:
        if not self.is_counted:
            self._require_cdf()
        return super().survival(time, eta, values, precision)

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return 1 + 0 * eta

    def _record(self) -> tuple[Any, dict[str, object]]:
        """A function cannot be saved, so a file has the call that asks for it."""
        return _loaded, {
            "link": self.link,
            "modelled": self.modelled,
            "locations": 1,
            "named": self.named,
        }

    def _require_cdf(self) -> None:
        if not self._gives(lambda x: self._trial(x).cdf(1.0)):
            raise BayesfoundError(
                f"NumPyro's {self.name} has no distribution function. Use "
                "predict_draws(kind='observation')."
            )

    def _trial(self, eta: AnyArray) -> Distribution:
        values = {name: LINKS[link].inverse(eta + 0.0) for name, link in self.named[1:]}
        return self.distribution(jnp.asarray(eta), values, 1.0)

    def _gives(self, function: Callable[[AnyArray], Any]) -> bool:
        try:
            jax.eval_shape(function, 0.0)
        except NotImplementedError, ImportError, ValueError, TypeError:
            return False
        return True


def _share_below(distribution: Distribution, y: AnyArray) -> AnyArray:
    key = jax.random.key(jax.lax.bitcast_convert_type(y, jnp.int64))
    return ((distribution.sample(key, (_SIMULATED,)) <= y).sum() + jax.random.uniform(key)) / (
        _SIMULATED + 1
    )


def _end(support: Any) -> float:
    """Return a lower bound that does not move with the parameters."""
    return (
        0.0
        if support in (constraints.positive, constraints.nonnegative, constraints.unit_interval)
        else -np.inf
    )


def custom_family(function: Callable[..., Distribution], /, **links: str) -> Family:
    """Make a family of a function that returns a NumPyro distribution of one number.

    Each of the function's arguments is given its link, as in
    ``bf.Family(lambda mu, kappa: dist.VonMises(mu, kappa), mu="identity", kappa="log")``.
    The first has the main formula, and the others may have formulas of their own.
    """
    if not callable(function) or not links:
        raise BayesfoundError(
            "Give a function that returns a NumPyro distribution, and a link for each of its "
            "arguments, as in bf.Family(lambda rate: dist.Poisson(rate), rate='log')."
        )
    for i, (name, link) in enumerate(links.items()):
        require_choice(name, link, _OTHER_LINKS if i else _LINKS)
    try:
        inspect.signature(function).bind(**links)
    except TypeError as error:
        raise BayesfoundError(f"The links must name the function's arguments: {error}.") from error
    with numpyro.validation_enabled(False):
        found = function(
            **{name: jnp.asarray(LINKS[link].inverse(0.0)) for name, link in links.items()}
        )
    if not isinstance(found, Distribution) or found.shape():
        raise BayesfoundError(
            "The function must return a NumPyro distribution of one number for each row. For "
            "anything else, write a bf.Program."
        )
    return Custom(function, tuple(links.items()))


def supplying(family: object) -> AbstractContextManager[object]:
    """Give the function that a saved fit lacks to the family that is loaded inside."""
    return _supplied.set(family)


@record("family/custom", f"{FAMILY_FIELDS} named")
def _loaded(named: tuple[tuple[str, str], ...], **fields: Any) -> Family:
    if not isinstance(given := _supplied.get(), Custom) or given.named != named:
        arguments = ", ".join(f"{name}={link!r}" for name, link in named)
        raise BayesfoundError(
            "A saved fit holds no code, and this one has a family of your own. Open it with "
            f"bf.load(path, family=bf.Family(function, {arguments}))."
        )
    return replace(given, **fields)
