"""Response distributions. A new one is a module here and an entry in `FAMILIES`."""

from collections.abc import Callable
from dataclasses import replace

from bayesfound.base.errors import BayesfoundError, listing, suggestion
from bayesfound.families.base import Family
from bayesfound.families.bernoulli import Bernoulli
from bayesfound.families.beta import Beta
from bayesfound.families.binomial import Binomial
from bayesfound.families.categorical import Categorical
from bayesfound.families.gamma import Gamma
from bayesfound.families.gaussian import Gaussian
from bayesfound.families.hinge import Hinge
from bayesfound.families.laplace import Laplace
from bayesfound.families.lognormal import LogNormal
from bayesfound.families.negative_binomial import NegativeBinomial
from bayesfound.families.poisson import Poisson
from bayesfound.families.student_t import StudentT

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
}


def get_family(choice: object, link: str | None, has_trials: bool) -> Family:
    if not isinstance(choice, Family):
        name = str(choice).lower().replace("-", "_").replace(" ", "_")
        name = "negative_binomial" if name in ("nb", "negbinomial", "negativebinomial") else name
        if name not in FAMILIES:
            raise BayesfoundError(
                f"family={choice!r} is not available.{suggestion(name, FAMILIES)} "
                f"Use {listing(FAMILIES, 20)}, or bf.Quantile(q)."
            )
        # As in R, binomial with no trials means one trial a row.
        choice = FAMILIES["bernoulli" if name == "binomial" and not has_trials else name]()
    return choice if link is None else replace(choice, link=link)
