"""Decision boundaries of five classifiers, and a decision that may be "refer".

python examples/boundaries.py [PICTURE.png]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import ListedColormap
from scipy import special

import bayesfound as bf


def log_odds(a, b):
    return 2.5 * (b - 1.2 * np.sin(2 * a))


def simulate(rows, rng):
    a, b = rng.uniform(-2.5, 2.5, (2, rows))
    return pd.DataFrame(
        {"a": a, "b": b, "y": 1 * (rng.random(rows) < special.expit(log_odds(a, b)))}
    )


rng = np.random.default_rng(0)
training, held_out = simulate(200, rng), simulate(5000, rng)

fits = {
    "Least squares": bf.Model("y ~ a + b", training, priors="flat").map(),
    "1 neighbour": bf.knn("y ~ a + b", training, k=1),
    "5 neighbours": bf.knn("y ~ a + b", training, k=5),
    "Support vector machine": bf.Model(
        "y ~ gp(a, b, width=1, lam=0.2)", training, family="hinge"
    ).map(),
    "Posterior": bf.Model("y ~ gp(a, b, width=1)", training, family="bernoulli").sample(seed=0),
}
errors = pd.DataFrame(
    [
        [bf.risk(fit, rows, loss="zero_one") for rows in (training, held_out)]
        for fit in fits.values()
    ],
    list(fits),
    ["training", "held out"],
)
least = np.mean((log_odds(held_out["a"], held_out["b"]) > 0) != held_out["y"])
print(f"Share of mistakes; the true boundary makes {least:.3f}\n{errors.round(3)}")

costs = pd.DataFrame({"say 0": [0, 1], "refer": [0.2, 0.2], "say 1": [1, 0]}, index=[0, 1])
print(f"\nWith these costs\n{costs}")
print(
    f"the posterior's decisions cost {bf.risk(fits['Posterior'], held_out, loss=costs):.3f} a row"
)

side = np.linspace(-2.5, 2.5, 140)
a, b = np.meshgrid(side, side)
grid = {"a": a.ravel(), "b": b.ravel()}
regions = {
    f"{name}: {errors.loc[name, 'held out']:.1%} wrong": 2
    * fit.decide(grid, loss="zero_one")["decision"]
    for name, fit in fits.items()
}
actions = fits["Posterior"].decide(grid, loss=costs)["decision"]
regions["Posterior, which may refer (grey)"] = costs.columns.get_indexer(actions)

figure, panels = plt.subplots(2, 3, figsize=(12, 8), sharex=True, sharey=True, layout="constrained")
shades = ListedColormap(["#cfe2f3", "#d9d9d9", "#fde0c5"])
for axes, (title, chosen) in zip(panels.flat, regions.items(), strict=True):
    axes.pcolormesh(a, b, np.reshape(chosen, a.shape), cmap=shades, vmin=0, vmax=2)
    axes.contour(a, b, log_odds(a, b), [0], colors="0.3", linestyles="--", linewidths=1)
    axes.scatter(training["a"], training["b"], s=12, c=np.where(training["y"], "C1", "C0"))
    axes.set_title(title)
figure.supxlabel(f"a (the true boundary is dashed, and is {least:.1%} wrong)")
figure.supylabel("b")

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "boundaries.png")
figure.savefig(picture, dpi=80)
print(f"\nThe boundaries are drawn in {picture}")
