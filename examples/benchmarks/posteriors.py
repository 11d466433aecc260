"""Effective draws a second, against general samplers."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pandas as pd
from measure import (
    HERE,
    Measured,
    compare,
    mcycle,
    measured,
    require_agreement,
    row,
    run_json,
    run_r,
    timed,
)
from numpyro.infer import MCMC, NUTS
from workloads import ADDITIVE, GROUPED, additive, catalogue, linear

import bayesfound as bf


def sampling(formula, table, family):
    seeds = iter(range(100))

    def work():
        bf.Model(formula, table, family=family).sample(seed=next(seeds))

    return work


def smallest_ess(fit):
    import arviz_stats

    sizes = arviz_stats.ess(fit.to_arviz().posterior.to_dataset())
    return min(float(values.min()) for values in sizes.values())


def export(model, table, y, family, path):
    """Write the problem with the model's own basis and default priors, Gaussian y standardised.

    Returns the map from a peer's coefficients to the predictor.
    """
    design = model.design()
    term = design.columns.str.rpartition(".").get_level_values(0)
    is_free = (term == "") | design.columns.str.endswith(".1")
    free = np.linalg.qr(design.loc[:, is_free])[0] * np.sqrt(len(y))
    x = np.hstack([free, design.loc[:, ~is_free]])
    block = np.append(np.full(is_free.sum(), -1), pd.factorize(term[~is_free])[0])
    group = table["g"].to_numpy() if "g" in table else np.zeros(0, int)
    block = np.append(block, np.full(len(set(group)), block.max() + 1))
    shift, unit, offset = 0.0, 1.0, 0.0
    if family == "gaussian":
        shift, unit = y.mean(), y.std()
        y = (y - shift) / unit
    else:
        offset = np.log(y.mean() / (1 - y.mean()) if family == "bernoulli" else y.mean())
    np.savez(path, x=x, y=y, offset=offset, block=block, group=group, family=family)

    def predictor(beta):
        dense, effects = np.split(beta, [x.shape[1]])
        return shift + offset + unit * (x @ dense + (effects[group] if len(group) else 0))

    return predictor


def against_samplers(options, folder, label, formula, table, family, target):
    model = bf.Model(formula, table, family=family)
    ours = measured("bayesfound", sampling, formula, table, family, repeats=9)
    fits = [model.sample(seed=seed) for seed in range(1, 10)]
    ours = ours._replace(ess=np.median([smallest_ess(fit) for fit in fits]))
    fitted = fits[0].predict(kind="link")
    predictor = export(model, table, table[formula.split()[0]], family, folder / "problem.npz")
    found = run_json(options.peers, HERE / "samplers.py", folder / "problem.npz")
    peers = [Measured(**each) for each in found]
    best = max(peers, key=lambda peer: peer.ess / peer.second)
    gaps = np.abs(predictor(np.array(best.answer)) - fitted["estimate"]) / fitted["sd"]
    require_agreement(best, gaps.max(), 0.25)
    if family == "gaussian":  # It takes over five minutes on the binary model.
        peers += run_r("rstanarm", table, formula, folder)
        # Its priors are its own.
        gaps = np.abs(peers[-1].answer - fitted["estimate"]) / fitted["sd"]
        require_agreement(peers[-1], gaps.max(), 1)
    compare(label, ours, peers, target)


def gaussian(options, folder):
    run = partial(against_samplers, options, folder)
    predictors = " + ".join(f"x{j}" for j in range(20))
    run("mcycle, 133 rows", "accel ~ s(times, k=20)", pd.read_csv(mcycle(folder)), "gaussian", 5)
    run("Linear, 20,000 × 20", f"y ~ {predictors}", linear(20_000, 20), "gaussian", 20)
    run("Additive, 5,000 rows", ADDITIVE, additive(5000), "gaussian", 300)


def families(options, folder):
    for label, rows, family, groups, target in [
        ("Binary, 5,000 rows", 5000, "bernoulli", 0, 100),
        ("Counts, 2,000 rows, 100 groups", 2000, "poisson", 100, 40),
        ("Binary, 1,200 rows, 300 groups", 1200, "bernoulli", 300, 5),
    ]:
        formula, table = GROUPED if groups else ADDITIVE, additive(rows, family, groups)
        against_samplers(options, folder, label, formula, table, family, target)


def nuts_on(program):
    """Return a function from a seed to four chains of NumPyro's NUTS, compiled only once."""

    @jax.jit
    def chain(key):
        mcmc = MCMC(NUTS(program), num_warmup=500, num_samples=1000, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    def run(seed):
        with jax.enable_x64(True):
            return jax.device_get(chain(jax.random.key(seed)))

    def sample():
        with ThreadPoolExecutor(2) as pool:
            return jax.tree.map(lambda *chains: np.stack(chains), *pool.map(run, range(4)))

    run(4)
    return sample


def own_program(options, folder):
    """Every family and term against NumPyro's NUTS on model.program."""
    from arviz_stats.base import array_stats

    table, models = catalogue(500)
    for name, (formula, keywords) in models.items():
        model = partial(bf.Model, formula, table, **keywords)
        first = timed(lambda model=model: model().sample(seed=0, progress=False))[0]
        mine, fit = timed(lambda model=model: model().sample(seed=1, progress=False))
        peer, theirs = timed(nuts_on(model().program))
        ours = fit.samples(group_by_chain=True)
        sites = [site for site in ours if not site.startswith(("z[", "local["))]
        sizes = [
            min(array_stats.ess(draws[site], chain_axis=0, draw_axis=1).min() for site in sites)
            for draws in (ours, theirs)
        ]
        gaps = (ours["coef"].mean((0, 1)) - theirs["coef"].mean((0, 1))) / ours["coef"].std((0, 1))
        if np.abs(gaps).max() > 0.25:
            sys.exit(f"NUTS and bayesfound disagree on {name}.")
        ratio = sizes[0] / mine / (sizes[1] / peer)
        own, other = (f"{x:.2g} s, ESS {n:,.0f}" for x, n in zip((mine, peer), sizes, strict=True))
        row(name, f"{first:.2g} s, {own}", f"NUTS: {other}", f"{ratio:.1f}×", "1×", ratio >= 1)
