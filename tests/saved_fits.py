"""A fit of each kind, and what it answers.

`python tests/saved_fits.py` writes them to `saved/`, for a format that has no folder there yet.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
from scipy import special

import bayesfound as bf
from bayesfound.data.table import Withheld
from bayesfound.io.netcdf import FORMAT

FOLDER = Path(__file__).parent / "saved"


def training():
    rng, n = np.random.default_rng(0), 48
    x, z, u, v, noise = rng.normal(size=(5, n))
    eta = 0.6 * x + np.sin(2 * z) + np.tile(rng.normal(0, 0.5, 6), 8)
    return pd.DataFrame(
        {
            **{"x": x, "z": z, "u": u, "v": v, "g": np.arange(n) % 6, "n": rng.integers(1, 4, n)},
            "f": rng.choice(["01", "é/b", "c"], n),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(n), "D"),
            "gappy": np.where(np.arange(n) == 20, np.nan, x),
            "y": eta + 0.3 * noise,
            "count": rng.poisson(np.exp(1 + 0.5 * eta)),
            "hits": rng.binomial(1, special.expit(eta)),
            "share": special.expit(eta + 0.3 * noise),
            "kind": np.array(list("pqr"))[np.digitize(eta + noise, [-0.5, 0.5])],
            "event": np.where(eta + noise > 0, "yes", "no"),
        }
    )


def build(name):
    table = training()

    def mode(formula, **options):
        return bf.Model(formula, table, **options).map()

    def posterior(formula, **options):
        return bf.Model(formula, table, **options).sample(25, 2, seed=0, warmup=50)

    def averaged():
        fits = {
            "near": bf.knn("y ~ x + z", table, k=5),
            "local": bf.local("y ~ z", table),
            "curves": posterior("y ~ f + day + s(z, k=5, by=f) + (1 + x|g)"),
            "tensor": mode("y ~ te(x, z, k=4) + poly(u, 2) + I(v * 2) + ridge(f, n)"),
            "process": mode("y ~ gp(z, k=8) + rbf(x, u, k=4, width=1)"),
            "network": mode("y ~ nn(x, z, hidden=2, lam=0.1)"),
            "sparse": mode("y ~ lasso(x, u, v, lam=1)", family="laplace"),
            "heavy": mode("y ~ x", family="student_t", priors={"x": dist.Normal(0, 1)}),
        }
        return bf.average(fits, weights="equal")

    def withheld():
        with tempfile.TemporaryDirectory() as folder:
            posterior("y ~ f + s(z, k=5)").save(path := Path(folder) / "fit.nc", data=False)
            return bf.load(path)

    sparse = "y ~ s(x, k=5) + horseshoe(u, v)"
    makers = {
        "average": averaged,
        "withheld": withheld,
        "width": lambda: posterior("y ~ rbf(z, k=4)", priors={"sigma": dist.Normal(0, 1)}),
        "prior": lambda: bf.Model(sparse, table).sample_prior(10, 1, seed=0),
        "scale": lambda: mode(["y ~ scale(x)", "sigma ~ z"], priors="flat", freq_weights="n"),
        "quantile": lambda: mode("y ~ C(f, contr.sum) + x", family=bf.Quantile(0.8)),
        "poisson": lambda: posterior("count ~ x + offset(log(n)) + (1|g/f)", family="poisson"),
        "bursts": lambda: mode("count ~ bs(gappy, df=4)", family="negative_binomial"),
        "binomial": lambda: mode("hits ~ s(z, period=(-3, 3), k=5)", family="binomial", trials="n"),
        "gamma": lambda: posterior("share ~ x", family="gamma", priors={"shape": "jeffreys"}),
        "beta": lambda: mode("share ~ x", family="beta", priors={"x": dist.HalfNormal(2)}),
        "lognormal": lambda: posterior("share ~ x + ar1(day, by=g)", family="lognormal"),
        "series": lambda: mode("count ~ x + ar1(g) + (1|f)", family="poisson"),
        "classes": lambda: mode("kind ~ x + z", family="categorical"),
        "event": lambda: mode("event ~ x + z", family="bernoulli", link="probit"),
        "machine": lambda: mode("event ~ gp(x, z, width=1, lam=1)", family="hinge", priors="flat"),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bf.BayesfoundWarning)  # The draws are few.
        return makers[name]()


NAMES = [
    *("average", "withheld", "width", "prior", "scale", "quantile", "poisson", "bursts"),
    *("binomial", "gamma", "beta", "classes", "event", "machine", "lognormal", "series"),
]


def answers(fit):
    """Return numbers that involve no fresh random draws."""
    new = training().head(5).assign(z=lambda rows: 0.9 * rows["z"])
    found = {"predict": fit.predict(new), "summary": fit.summary()}
    if not isinstance(fit._rows, Withheld):
        found["training"] = fit.predict()["estimate"]
    if fit._has_probabilities:
        found["log_density"] = fit.log_density(new)
    if hasattr(fit, "edf"):
        found["edf"] = fit.edf
    return {name: np.ravel(values).tolist() for name, values in found.items()}


if __name__ == "__main__":
    if (folder := FOLDER / f"format-{FORMAT}").exists():
        sys.exit(f"{folder} holds a released format's files, which must stay as they are.")
    folder.mkdir()
    fits = {name: build(name) for name in NAMES}
    for name, fit in fits.items():
        fit.save(folder / f"{name}.nc")
    expected = {name: answers(fit) for name, fit in fits.items()}
    (folder / "answers.json").write_text(json.dumps(expected) + "\n")
