"""What users wait for around a fit: a prediction, the command, the report."""

import os
import sys
from functools import partial

import numpy as np
from measure import HERE, Measured, compare, mcycle, measured, require_agreement, run_json, run_r
from workloads import ADDITIVE, additive

import bayesfound as bf

# A child's peak memory starts at its parent's, so the parent must be small.
LAUNCHER = """
import json, resource, subprocess, sys, time
start = time.perf_counter()
lines = subprocess.run(sys.argv[1:], capture_output=True, text=True, check=True).stdout.splitlines()
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([time.perf_counter() - start, peak, lines]))
"""


def one_row():
    table = additive(5000)
    return partial(bf.Model(ADDITIVE, table).sample(seed=0).predict, table.head(1))


def predict(options, folder):
    ours = measured("bayesfound", one_row, repeats=300)
    (peer,) = run_r("predict", additive(5000), ADDITIVE, folder)
    require_agreement(peer, abs(peer.answer - ours.answer.estimate[0]) / ours.answer.sd[0], 0.5)
    compare("`predict` of one row from a posterior", ours, [peer], 1)


def whole_process(name, folder, *parts):
    """Both sides start without their caches of compiled code, and then keep them."""
    caches = {"XDG_CACHE_HOME": f"{folder}/cache", "PYTENSOR_FLAGS": f"base_compiledir={folder}/py"}
    runs = [
        run_json(sys.executable, "-c", LAUNCHER, *parts, env=os.environ | caches) for _ in range(4)
    ]
    seconds, (_, peak, lines) = [each[0] for each in runs], runs[-1]
    sigma = next(float(line.split()[1]) for line in lines if line.startswith("sigma"))
    return Measured(name, seconds[0], np.median(seconds[1:]), 1024 * peak, sigma)


def command(options, folder):
    path, formula = mcycle(folder), "accel ~ s(times, k=20)"
    ours = whole_process("ours", folder, sys.executable, "-m", "bayesfound", "fit", path, formula)
    script = options.peers, HERE / "bambi_script.py", path
    plain = whole_process("Bambi's `hsgp`, default priors", folder, *script)
    scaled = whole_process("Bambi's `hsgp`, scaled priors", folder, *script, "scaled")
    require_agreement(scaled, abs(scaled.answer / ours.answer - 1), 0.05)
    compare("`bayesfound fit` on mcycle, whole process", ours, [plain, scaled], 3)


def arviz_by_hand(fit, folder):
    """The diagnostics in a report, by ArviZ's own calls, with its pictures written to files."""
    import arviz_plots
    import arviz_stats
    import matplotlib.pyplot as plt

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


def reporting(folder, by_hand):
    model = bf.Model(ADDITIVE, additive(5000))
    # A fit keeps what it has computed, so each call gets a new one.
    fits = [model.sample(seed=seed) for seed in range(3)]
    if by_hand:
        return lambda: arviz_by_hand(fits.pop(), folder)
    return lambda: fits.pop().report(folder / "report.html")


def report(options, folder):
    ours, peer = (measured("ArviZ by hand", reporting, folder, x, repeats=2) for x in (False, True))
    compare("`report()`, 5,000 rows", ours, [peer], 0.77)
