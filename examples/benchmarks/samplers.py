"""NumPyro's and nutpie's NUTS on a problem that run.py exported. Runs in the peers' environment.

Both get bayesfound's own orthogonal basis and priors, and groups as indices. Compilation is
left out of the time that counts.
"""

import json
import sys
import time
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import nutpie
import pymc as pm
from arviz_stats.base import array_stats
from measure import peak_bytes, reset_peak
from numpyro.infer import MCMC, NUTS

CHAINS, DRAWS = 4, 1000
numpyro.set_host_device_count(CHAINS)
numpyro.enable_x64()


class Problem(NamedTuple):
    """`block` numbers the scale of each of x's columns and then each group, or is -1 for none."""

    x: np.ndarray
    y: np.ndarray
    offset: float
    block: np.ndarray
    group: np.ndarray
    family: str

    def predictor(self, x, beta):
        columns = self.x.shape[1]
        dense = self.offset + x @ beta[:columns]
        return dense + beta[columns:][self.group] if len(self.group) else dense


def numpyro_sampler(problem, centred):
    x, y, block = problem.x, problem.y, problem.block
    free, terms = int((block < 0).sum()), int(block.max()) + 1

    def program(x, y):
        half_t = dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 2.5))
        beta = numpyro.sample("free", dist.Normal(0, 2.5).expand([free]))
        if terms:
            tau = numpyro.sample("tau", half_t.expand([terms]))[block[free:]]
            raw = numpyro.sample("raw", dist.Normal(0, tau if centred else np.ones(len(tau))))
            beta = jax.numpy.concatenate([beta, raw if centred else tau * raw])
        eta = problem.predictor(x, numpyro.deterministic("beta", beta))
        response = {
            "gaussian": lambda: dist.Normal(eta, numpyro.sample("sigma", half_t)),
            "bernoulli": lambda: dist.Bernoulli(logits=eta),
            "poisson": lambda: dist.Poisson(jax.numpy.exp(eta)),
        }
        numpyro.sample("y", response[problem.family](), obs=y)

    def run(key, x, y):
        mcmc = MCMC(NUTS(program), num_warmup=500, num_samples=DRAWS, progress_bar=False)
        mcmc.run(key, x, y)
        return mcmc.get_samples()

    # MCMC.run compiles again on every call unless it is itself inside a compiled function.
    chains = jax.pmap(run, in_axes=(0, None, None))
    return lambda seed: jax.device_get(chains(jax.random.split(jax.random.key(seed), CHAINS), x, y))


def nutpie_model(problem, centred):
    x, y, block = problem.x, problem.y, problem.block
    free, terms = int((block < 0).sum()), int(block.max()) + 1
    with pm.Model() as model:
        beta = pm.Normal("free", 0, 2.5, shape=free)
        if terms:
            tau = pm.HalfStudentT("tau", nu=3, sigma=2.5, shape=terms)[block[free:]]
            raw = pm.Normal("raw", 0, tau if centred else 1, shape=len(block) - free)
            beta = pm.math.concatenate([beta, raw if centred else tau * raw])
        eta = problem.predictor(pm.math.constant(x), pm.Deterministic("beta", beta))
        if problem.family == "gaussian":
            pm.Normal("y", eta, pm.HalfStudentT("sigma", nu=3, sigma=2.5), observed=y)
        elif problem.family == "bernoulli":
            pm.Bernoulli("y", logit_p=eta, observed=y)
        else:
            pm.Poisson("y", pm.math.exp(eta), observed=y)
    return nutpie.compile_pymc_model(model)


def run_nutpie(model, adaptation, seed):
    options = {"draws": DRAWS, "chains": CHAINS, "progress_bar": False, "adaptation": adaptation}
    posterior = nutpie.sample(model, seed=seed, **options).posterior
    return {name: values.to_numpy() for name, values in posterior.data_vars.items()}


def measure(name, sampler, compile_seconds=None):
    """Without `compile_seconds`, the sampler compiles in its first run."""
    before, start = reset_peak(), time.perf_counter()
    if compile_seconds is None:
        sampler(0)
    middle = time.perf_counter()
    draws = sampler(1)
    seconds = time.perf_counter() - middle
    kept = [
        draws[site].reshape(CHAINS, DRAWS, -1) for site in ("beta", "tau", "sigma") if site in draws
    ]
    ess = array_stats.ess(np.moveaxis(np.concatenate(kept, axis=-1), -1, 0), method="bulk")
    return {
        "name": name,
        "first": middle - start if compile_seconds is None else compile_seconds + seconds,
        "second": seconds,
        "memory": peak_bytes() - before,
        "ess": float(ess.min()),
        "answer": draws["beta"].mean(axis=(0, 1)).tolist(),
    }


def main(path):
    problem = Problem(*(np.load(path)[name][()] for name in Problem._fields))
    block, results = problem.block, []
    for centred in (True, False) if block.max() >= 0 else (True,):
        form = "" if block.max() < 0 else ", centred" if centred else ", non-centred"
        results.append(measure(f"NumPyro{form}", numpyro_sampler(problem, centred)))
        start = time.perf_counter()
        model = nutpie_model(problem, centred)
        nutpie.sample(model, tune=10, draws=10, chains=1, progress_bar=False)
        setup = time.perf_counter() - start
        for adaptation in ("diag", "low_rank"):
            sampler = partial(run_nutpie, model, adaptation)
            results.append(measure(f"nutpie {adaptation}{form}", sampler, setup))
    print(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
