"""Response distributions. A new one is a module here and an entry in `FAMILIES`."""

import re
from collections.abc import Callable
from dataclasses import replace

from bayesfound.base.errors import BayesfoundError, listing, suggestion
from bayesfound.families.accelerated_time import Exponential, LogLogistic, Weibull
from bayesfound.families.base import Family
from bayesfound.families.bernoulli import Bernoulli
from bayesfound.families.beta import Beta
from bayesfound.families.beta_binomial import BetaBinomial
from bayesfound.families.binomial import Binomial
from bayesfound.families.categorical import Categorical
from bayesfound.families.cox import Cox
from bayesfound.families.gamma import Gamma
from bayesfound.families.gaussian import Gaussian
from bayesfound.families.gev import ExtremeValue
from bayesfound.families.hinge import Hinge
from bayesfound.families.laplace import Laplace
from bayesfound.families.lognormal import LogNormal
from bayesfound.families.negative_binomial import NegativeBinomial
from bayesfound.families.ordinal import Ordinal
from bayesfound.families.poisson import Poisson
from bayesfound.families.sinh_arcsinh import SinhArcsinh
from bayesfound.families.student_t import StudentT
from bayesfound.families.tweedie import Tweedie
from bayesfound.families.zeros import Hurdle, ZeroInflated

FAMILIES: dict[str, Callable[[], Family]] = {
    "gaussian": Gaussian,
    "student_t": StudentT,
    "laplace": Laplace,
    "bernoulli": Bernoulli,
    "binomial": Binomial,
    "categorical": Categorical,
    "poisson": Poisson,
    "negative_binomial": NegativeBinomial,
    "gamma": Gamma,
    "lognormal": LogNormal,
    "beta": Beta,
    "hinge": Hinge,
    "ordinal": Ordinal,
    "beta_binomial": BetaBinomial,
    "tweedie": Tweedie,
    "weibull": Weibull,
    "loglogistic": LogLogistic,
    "exponential": Exponential,
    "cox": Cox,
    "gev": ExtremeValue,
    "sinh_arcsinh": SinhArcsinh,
    "zero_inflated_poisson": lambda: ZeroInflated(Poisson()),
    "zero_inflated_negative_binomial": lambda: ZeroInflated(NegativeBinomial()),
    "zero_inflated_binomial": lambda: ZeroInflated(Binomial()),
    "hurdle_poisson": lambda: Hurdle(Poisson()),
    "hurdle_negative_binomial": lambda: Hurdle(NegativeBinomial()),
    "hurdle_gamma": lambda: Hurdle(Gamma()),
    "hurdle_lognormal": lambda: Hurdle(LogNormal()),
    "hurdle_beta": lambda: Hurdle(Beta()),
}


def get_family(choice: object, link: str | None, has_trials: bool) -> Family:
    if not isinstance(choice, Family):
        name = str(choice).lower().replace("-", "_").replace(" ", "_")
        name = re.sub(r"(^|_)(nb|negbinomial|negativebinomial)$", r"\1negative_binomial", name)
        if name not in FAMILIES:
            raise BayesfoundError(
                f"family={choice!r} is not available.{suggestion(name, FAMILIES)} "
                f"Use {listing(FAMILIES, 40)}, bf.Quantile(q) or bf.Family(...)."
            )
        # As in R, binomial with no trials means one trial a row.
        choice = FAMILIES["bernoulli" if name == "binomial" and not has_trials else name]()
    return choice if link is None else replace(choice, link=link)
