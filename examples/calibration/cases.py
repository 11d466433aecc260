"""The models that are calibrated. Every prior is given, since the defaults look at the response."""

import re
from dataclasses import dataclass, field

import numpy as np
import numpyro.distributions as dist
import pandas as pd

import bayesfound as bf

CURVE = "x + s(x, k=8)"
BASE = f"{CURVE} + (1|g)"
SMALL, LARGER = 12, 80
FAMILIES = {
    "gaussian": {"sigma": dist.LogNormal(-0.7, 0.7)},
    "student_t": {"sigma": dist.LogNormal(-0.7, 0.7), "nu": dist.Gamma(4, 0.5)},
    "laplace": {"sigma": dist.LogNormal(-0.7, 0.7)},
    "quantile": {"sigma": dist.LogNormal(-1.5, 0.7)},
    "bernoulli": {},
    "binomial": {},
    "categorical": {},
    "poisson": {},
    "negative_binomial": {"theta": dist.LogNormal(1, 1)},
    "gamma": {"shape": dist.LogNormal(1.5, 0.6)},
    "lognormal": {"sigma": dist.LogNormal(-0.7, 0.4)},
    "beta": {"phi": dist.LogNormal(3, 0.5)},
    "hinge": {},
}
_SHARE, _SIGMA, _SHAPE = dist.Beta(2, 5), dist.LogNormal(-0.7, 0.4), dist.LogNormal(1, 0.4)
# These run on the whitened engine alone. Cox is absent, since its knots follow the response.
OTHER_FAMILIES = {
    "ordinal": {"gap[1]": dist.LogNormal(0, 0.4)},
    **{
        f"{wrapper}_{name}": FAMILIES[name] | {share: _SHARE}
        for wrapper, share, names in [
            ("zero_inflated", "zi", "poisson negative_binomial binomial"),
            ("hurdle", "hu", "poisson negative_binomial gamma lognormal beta"),
        ]
        for name in names.split()
    },
    "tweedie": {"phi": dist.LogNormal(0, 0.5), "power": dist.Uniform(1.2, 1.8)},
    "weibull": {"shape": _SHAPE},
    "loglogistic": {"shape": dist.LogNormal(1.5, 0.3)},
    "exponential": {},
    "beta_binomial": {"phi": dist.LogNormal(1.5, 0.7)},
    "gev": {"sigma": _SIGMA, "xi": dist.Uniform(-0.3, 0.3)},
    "sinh_arcsinh": {"sigma": _SIGMA, "skew": dist.Uniform(-1, 1), "tail": dist.LogNormal(0, 0.2)},
    "own": {"scale": _SIGMA},
}
_OBJECTS = {
    "quantile": bf.Quantile(0.8, sandwich=False),
    "ordinal": bf.Ordinal([0, 1, 2]),
    "own": bf.Family(lambda loc, scale: dist.Logistic(loc, scale), loc="identity", scale="log"),
}
COEFFICIENT, SCALE = dist.Normal(0, 0.7), dist.HalfNormal(0.7)


@dataclass(frozen=True)
class Case:
    """Replicates are split among `sizes`. `priors` adds to the family's. Other scales get SCALE."""

    engine: str
    family: str
    terms: str = BASE
    sizes: tuple[int, ...] = (SMALL, LARGER)
    priors: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    sigma: str | None = None  # Its terms, if it has a formula.
    response: str = "y"

    @property
    def title(self):
        extras = [f"`sigma ~ {self.sigma}`"] if self.sigma else []
        extras += [f"`{self.response}`"] if self.response != "y" else []
        extras += [f"{name} {value}" for name, value in self.options.items()]
        return ", ".join([f"`{self.terms}`".replace("|", "\\|"), *extras])

    def observed(self, table, y):
        """Return the table with as much of `y` as is seen."""
        if self.response.startswith("Surv"):
            return table.assign(y=np.minimum(y, table["w"]), event=y <= table["w"])
        return table.assign(y=np.floor(y) if self.response.startswith("interval") else y)

    def model(self, table):
        formulas = [
            f"{self.response} ~ {self.terms}",
            *([f"sigma ~ {self.sigma}"] if self.sigma else []),
        ]
        priors = {"*": SCALE, "Intercept": COEFFICIENT, **self.priors}
        if self.terms.startswith("x"):
            priors.setdefault("x", COEFFICIENT)
        if not self.sigma:
            priors = (FAMILIES | OTHER_FAMILIES)[self.family] | priors
        return bf.Model(
            formulas,
            table,
            family=_OBJECTS.get(self.family, self.family),
            priors=priors,
            trials="trials" if re.search("(?<!negative_)binomial", self.family) else None,
            progress=False,
            **self.options,
        )


def predictors(rows):
    """Return the same columns for every replicate, and a response that any family could have."""
    rng, number = np.random.default_rng(rows), np.arange(rows)
    table = pd.DataFrame(rng.uniform(-1.7, 1.7, (rows, 8)), columns=[*"xz", *"ABCDEF"])
    return table.assign(g=number % 6, h=number // 2, trials=5, w=rng.uniform(0.3, 3, rows))


def placeholder(family, rows):
    """Return some response that the family allows, so that a model can be made for its prior."""
    number = np.arange(rows)
    if family in ("bernoulli", "hinge"):
        return number % 2
    if re.search("poisson|binomial|categorical|ordinal", family):
        return number % 3
    return np.random.default_rng(0).uniform(0.1, 0.9, rows)


_SPARSE = "A, B, C, D, E, F"
_SLAB = {f"slab[horseshoe({_SPARSE})]": dist.LogNormal(0, 0.3)}
_SPREAD = {"sigma_Intercept": dist.Normal(-0.7, 0.5), "sigma_z": dist.Normal(0, 0.3)}


def _every_family(engine):
    # Replicates of the hinge are kept with a chance that falls quickly with the rows.
    return [
        Case(engine, family, sizes=(SMALL,) if family == "hinge" else (SMALL, LARGER))
        for family in FAMILIES
        if engine == "nuts" or family not in ("gaussian", "lognormal")
    ]


CASES = [
    Case("collapsed", "gaussian"),
    Case("collapsed", "gaussian", "x + s(x) + (1|h)", (60,), {"s(x)": dist.LogNormal(0, 1.5)}),
    Case("collapsed", "gaussian", f"{CURVE} + (1 + x|g)", options={"var_weights": "w"}),
    Case("collapsed", "gaussian", "x * z + te(x, z, k=4) + (1|g/h)", (30,),
         {"z": COEFFICIENT, "x:z": COEFFICIENT}),
    Case("collapsed", "gaussian", "rbf(x, k=6)", (30,)),
    Case("whitened", "gaussian", f"{BASE} + lasso({_SPARSE})"),
    Case("whitened", "gaussian", f"{BASE} + horseshoe({_SPARSE})", priors=_SLAB),
    Case("whitened", "gaussian", priors=_SPREAD, sigma="z"),
    *_every_family("whitened"),
    Case("whitened", "bernoulli", f"{CURVE} + (1|h)", (60,), options={"link": "probit"}),
    Case("whitened", "negative_binomial", CURVE, (400,)),
    Case("collapsed", "lognormal"),
    Case("collapsed", "gaussian", "x + ar1(h)", priors={"rho[ar1(h)]": dist.Uniform(-1, 1)}),
    Case("whitened", "poisson", "x + ar1(z, by=g)", (40,), {"rho[ar1(z):g]": dist.Beta(2, 2)}),
    *_every_family("nuts"),
    Case("nuts", "gaussian", "x + ar1(h)", (40,), {"rho[ar1(h)]": dist.Uniform(-1, 1)}),
    *(Case("whitened", family, sizes=(40,)) for family in OTHER_FAMILIES),
    Case("whitened", "gaussian", sizes=(40,), options={"se": "w"}),
    Case("whitened", "weibull", sizes=(40,), response="Surv(y, event)"),
    Case("whitened", "gaussian", sizes=(40,), response="interval(y, y + 1)"),
    Case("whitened", "poisson", sizes=(40,), response="truncated(y, lower=0, upper=4)"),
]  # fmt: skip
