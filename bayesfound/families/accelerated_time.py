"""Times with log y = η + W/shape: the Weibull, the exponential and the log-logistic."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import numpyro.distributions as dist

from bayesfound.base.arrays import AnyArray, namespace
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Parameter, Values
from bayesfound.families.links import special_function
from bayesfound.families.tails import LOGISTIC, MINIMUM
from bayesfound.families.transformed import TIMES, Transformed
from bayesfound.priors.scalar import default_prior


@dataclass(frozen=True)
class AcceleratedTime(Transformed):
    """A variance weight divides the variance of log y."""

    links = ("log",)
    ends = 0, np.inf
    parameters: ClassVar[tuple[Parameter, ...]] = (
        Parameter("shape", default_prior(dist.LogNormal, 0.0, 2.0)),
    )
    support = TIMES

    @abstractmethod
    def moment(self, power: AnyArray) -> AnyArray:
        """Return E exp(power·W)."""

    def standardised(
        self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        shape, xp = _shape(values, precision), namespace(y, eta)
        return shape * (xp.log(y) - eta), xp.log(shape) - xp.log(y)

    def restored(self, z: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return self.inverse_link(eta + z / _shape(values, precision))

    def mean_and_variance(
        self, eta: AnyArray, values: Values, precision: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        scale, shape = self.inverse_link(eta), _shape(values, precision)
        first, second = self.moment(1 / shape), self.moment(2 / shape)
        return scale * first, scale**2 * namespace(second).where(
            second < np.inf, second - first**2, np.inf
        )

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        return _shape(values, precision) ** 2 + 0 * eta


def _shape(values: Values, precision: AnyArray) -> AnyArray:
    return values.get("shape", 1.0) * precision**0.5


@record("family/weibull", FAMILY_FIELDS)
@dataclass(frozen=True)
class Weibull(AcceleratedTime):
    name = "weibull"
    standard = MINIMUM

    def moment(self, power: AnyArray) -> AnyArray:
        return namespace(power).exp(special_function("gammaln")(1 + power))


@record("family/exponential", FAMILY_FIELDS)
@dataclass(frozen=True)
class Exponential(Weibull):
    name = "exponential"
    parameters = ()
    has_scale = False
    is_mean_linked = True


@record("family/loglogistic", FAMILY_FIELDS)
@dataclass(frozen=True)
class LogLogistic(AcceleratedTime):
    name = "loglogistic"
    standard = LOGISTIC

    def moment(self, power: AnyArray) -> AnyArray:
        xp = namespace(power)
        return xp.where(power < 1, 1 / xp.sinc(power), np.inf)
