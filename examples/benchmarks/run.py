"""Time bayesfound beside its peers, after checking that the answers agree.

    python examples/benchmarks/run.py --peers PYTHON [SECTION ...]

PYTHON has requirements.txt installed. R needs mgcv, rstanarm, MASS and jsonlite.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import arviz_plots
import arviz_stats
import jax.monitoring
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import statsmodels.api as sm
from arviz_stats.base import array_stats
from numpyro.infer import MCMC, NUTS
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVC
from statsmodels.nonparametric.kernel_regression import KernelReg
from workloads import ADDITIVE, GROUPED, additive, catalogue, linear

import bayesfound as bf

HERE = Path(__file__).parent


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def typical(work, repeats=5):
    """Return the median seconds of calls after the first."""
    work()
    return float(np.median([timed(work)[0] for _ in range(repeats)]))


def run_json(*command):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[1]} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.strip().splitlines()[-1])


def run_r(task, table, formula, folder, family="gaussian"):
    table.to_csv(folder / "table.csv", index=False)
    return run_json("Rscript", HERE / "peers.R", task, folder / "table.csv", formula, family)


def mcycle(folder):
    run_json("Rscript", HERE / "peers.R", "mcycle", folder / "mcycle.csv")
    return folder / "mcycle.csv"


def first_call(formula, table, method, family="gaussian"):
    """Seconds for a model and one fit in a new process: compilation in, importing out."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_fit_once, formula, table, method, family).result()


def _fit_once(formula, table, method, family):
    return timed(lambda: getattr(bf.Model(formula, table, family=family), method)())[0]


def smallest_ess(fit):
    sizes = arviz_stats.ess(fit.to_arviz().posterior.to_dataset())
    return min(float(values.min()) for values in sizes.values())


def report(label, ratio, target):
    print(f"{label}: {ratio:,.2f}× (target {target}×, {'met' if ratio >= target else 'MISSED'})")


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
    model = partial(bf.Model, formula, table, family=family)
    runs = [timed(lambda seed=seed: model().sample(seed=seed)) for seed in range(10)]
    ours = {
        "name": "bayesfound",
        "first": first_call(formula, table, "sample", family),
        "second": np.median([seconds for seconds, _ in runs[1:]]),
        "ess": np.median([smallest_ess(fit) for _, fit in runs[1:]]),
        "error": 0.0,
    }
    y, fitted = table[formula.split()[0]], runs[-1][1].predict(kind="link")
    predictor = export(model(), table, y, family, folder / "problem.npz")
    peers = run_json(options.peers, HERE / "samplers.py", folder / "problem.npz")
    for peer in peers:
        gaps = np.abs(predictor(np.array(peer.pop("beta"))) - fitted["estimate"])
        peer["error"] = (gaps / fitted["sd"]).max()
    if family == "gaussian":  # It takes over five minutes on the binary model.
        peers.append(run_r("rstanarm", table, formula, folder))
    results = pd.DataFrame([ours, *peers]).set_index("name")
    results["ess/s"] = results["ess"] / results["second"]
    print(f"\n{label} (error: largest gap between fitted predictors, in posterior sds)")
    print(results.to_string(float_format="{:,.3f}".format))
    best = results.iloc[1:]["ess/s"].idxmax()
    if results.loc[best, "error"] > 0.25:
        sys.exit(f"{best} and bayesfound disagree.")
    report(f"Against {best}", results["ess/s"].iloc[0] / results.loc[best, "ess/s"], target)


def posterior(options, folder):
    compare = partial(against_samplers, options, folder)
    predictors = " + ".join(f"x{j}" for j in range(20))
    compare("mcycle", "accel ~ s(times, k=20)", pd.read_csv(mcycle(folder)), "gaussian", 5)
    compare("Linear, 20,000 × 20", f"y ~ {predictors}", linear(20_000, 20), "gaussian", 20)
    compare("Additive, 5,000 rows", ADDITIVE, additive(5000), "gaussian", 300)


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
    table, models = catalogue(options.rows)
    print(f"\nAgainst NUTS on the same program, {options.rows:,} rows")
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
        label = f"{name}: first {first:.1f} s, then {mine:.2f} s for ESS {sizes[0]:,.0f}"
        label += f"; NUTS {peer:.2f} s for {sizes[1]:,.0f}"
        report(label, sizes[0] / mine / (sizes[1] / peer), 1)


def mode(options, folder):
    for rows, family, groups, target in [
        (5000, "gaussian", 0, 1),
        (1_000_000, "gaussian", 0, 4),
        (100_000, "bernoulli", 0, 2),
        (2000, "poisson", 100, 2),
    ]:
        formula, table = GROUPED if groups else ADDITIVE, additive(rows, family, groups)
        model = partial(bf.Model, formula, table, family=family, priors="flat")
        seconds = typical(lambda model=model: model().map())
        fitted = model().map().predict(table.head(200))
        first = first_call(formula, table, "map", family)
        print(f"\nREML, {family}, {rows:,} rows: {seconds:.4f} s, first call {first:.2f} s")
        peers = run_r("map", table, formula, folder, family)
        for peer in peers:
            error = (np.abs(peer["fitted"] - fitted["estimate"]) / fitted["sd"]).max()
            print(f"  {peer['name']}: {peer['second']:.4f} s, within {error:.3f} standard errors")
            # Only gam fits the same model: bam rounds the predictors, which moves the knots.
            if peer["name"].startswith("gam") and error > 0.1:
                sys.exit("mgcv and bayesfound disagree.")
        report("Against the best", min(peer["second"] for peer in peers) / seconds, target)


def least_squares(options, folder):
    table = linear(1_000_000, 50)

    def ours():
        return bf.Model("y ~ .", table, priors="flat").map().coef

    def theirs():
        return sm.OLS(table["y"], sm.add_constant(table.drop(columns="y"))).fit().params

    np.testing.assert_allclose(ours(), theirs(), atol=1e-10)
    mine, peer = typical(ours, 3), typical(theirs, 3)
    report(
        f"\nLeast squares, 1,000,000 × 50: {mine:.3f} s, statsmodels {peer:.3f} s", peer / mine, 3
    )


def predict(options, folder):
    table = additive(5000)
    fit, row = bf.Model(ADDITIVE, table).sample(seed=0), table.head(1)
    mine, peer = typical(lambda: fit.predict(row), 300), run_r("predict", table, ADDITIVE, folder)
    report(f"\nOne row: {1e3 * mine:.2f} ms, mgcv {1e3 * peer:.2f} ms", peer / mine, 1)


def against_scikit_learn(label, ours, peers, tolerance):
    """Each side goes from a table to predictions for new rows. The quickest of `peers` counts."""
    first, result = timed(ours)
    np.testing.assert_allclose(result, peers[0](), atol=tolerance)
    mine, peer = typical(ours), min(map(typical, peers))
    label = f"{label}: {mine:.4f} s (first call {first:.2f} s), scikit-learn {peer:.4f} s"
    report(label, peer / mine, 0.67)


def neighbours(options, folder):
    print()
    for rows, columns in [(1000, 4), (5000, 4), (100_000, 4), (1_000_000, 4), (20_000, 50)]:
        table, new = (
            additive(n, seed=n) if columns == 4 else linear(n, columns, n) for n in (rows, 2000)
        )

        def ours(table=table, new=new):
            return bf.knn("y ~ .", table, k=10).predict(new)["estimate"]

        def theirs(jobs, table=table, new=new):
            fit = KNeighborsRegressor(10, n_jobs=jobs).fit(table.drop(columns="y"), table["y"])
            return fit.predict(new.drop(columns="y"))

        peers = partial(theirs, 1), partial(theirs, -1)
        against_scikit_learn(f"10 neighbours, {rows:,} × {columns}", ours, peers, 1e-10)


def machine(options, folder):
    print()
    for rows, width, cost in [
        (200, 0.5, 1),
        (1000, 0.5, 1),
        (5000, 0.5, 1),
        (5000, 0.3, 100),
        (20_000, 0.5, 1),
    ]:
        table, new = additive(rows, "bernoulli"), additive(1000, seed=1).drop(columns="y")
        formula = f"y ~ gp(a, b, c, d, width={width}, lam={1 / cost})"

        def ours(formula=formula, table=table, new=new):
            fit = bf.Model(formula, table, family="hinge", priors="flat").map()
            return fit.predict(new)["estimate"]

        def theirs(table=table, new=new, width=width, cost=cost):
            fit = SVC(C=cost, gamma=0.5 / width**2).fit(table.drop(columns="y"), table["y"])
            return fit.decision_function(new)

        against_scikit_learn(f"SVM, {rows:,} rows, C = {cost}", ours, [theirs], 5e-3 * cost**0.5)


def local(options, folder):
    table = additive(5000)

    def ours():
        fit = bf.local("y ~ c", table)
        return fit.bandwidth["c"], fit.predict()["estimate"]

    def theirs():
        fit = KernelReg(table["y"], table["c"], "c", "ll", bw="cv_ls")
        return abs(fit.bw[0]), fit.fit()[0]

    (first, (width, fitted)), (peer, (their_width, their_fitted)) = timed(ours), timed(theirs)
    np.testing.assert_allclose(width, their_width, rtol=0.02)
    np.testing.assert_allclose(fitted, their_fitted, atol=0.02)
    mine = typical(ours, 3)
    label = f"\nLocal linear, 5,000 rows: {mine:.2f} s (first call {first:.2f} s)"
    report(f"{label}, statsmodels {peer:.1f} s", peer / mine, 10)


def arviz_by_hand(fit, folder):
    """The diagnostics in a report, by ArviZ's own calls, with its pictures written to files."""
    tree, names = fit.to_arviz().load(), ["coef", "sigma", "tau"]
    arviz_stats.summary(tree, var_names=names)
    loo = arviz_stats.loo(tree, pointwise=True)
    arviz_stats.loo_pit(tree)
    arviz_stats.psense_summary(tree, var_names=names)
    for draw in (
        partial(arviz_plots.plot_trace, tree, var_names=names),
        partial(arviz_plots.plot_rank, tree, var_names=names),
        partial(arviz_plots.plot_ppc_dist, tree),
        partial(arviz_plots.plot_khat, loo),
    ):
        draw(backend="matplotlib").savefig(folder / "picture.png", dpi=110)
        plt.close("all")


def html_report(options, folder):
    model = bf.Model(ADDITIVE, additive(5000))
    # A fit keeps what it has computed, so each call gets a new one.
    mine, peer = (
        [timed(partial(work, model.sample(seed=seed)))[0] for seed in range(4)]
        for work in (
            lambda fit: fit.report(folder / "report.html"),
            partial(arviz_by_hand, folder=folder),
        )
    )
    first, mine, peer = mine[0], np.median(mine[1:]), np.median(peer[1:])
    label = f"\nReport, 5,000 rows: {mine:.2f} s (first call {first:.2f} s), ArviZ {peer:.2f} s"
    report(label, peer / mine, 0.77)


def command(options, folder):
    def process(*parts):
        return typical(lambda: subprocess.run(parts, check=True, capture_output=True), 3)

    path = mcycle(folder)
    mine = process(sys.executable, "-m", "bayesfound", "fit", path, "accel ~ s(times, k=20)")
    peer = process(options.peers, HERE / "bambi_script.py", path)
    report(f"\nWhole process on mcycle: {mine:.2f} s, Bambi {peer:.2f} s", peer / mine, 3)


def scaling(options, folder):
    bf.Model(ADDITIVE, additive(5000)).sample(seed=0)
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    print()
    for rows in (500, 100_000, 1_000_000, 10_000_000):
        table = additive(rows)
        seconds = typical(lambda table=table: bf.Model(ADDITIVE, table).sample(seed=0), 3)
        print(f"Posterior, {rows:,} rows: {seconds:.3f} s")
    print(f"Compilations for these new sizes: {sum('backend_compile' in name for name in events)}")


SECTIONS = {
    f.__name__: f
    for f in (
        *(posterior, families, own_program, mode, least_squares, predict),
        *(neighbours, machine, local, html_report, command, scaling),
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    parser.add_argument("--rows", type=int, default=500, help="for own_program (500)")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for section in options.sections or SECTIONS:
            SECTIONS[section](options, Path(scratch))
