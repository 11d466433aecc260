"""Too stiff, about right and too supple, as a polynomial's degree, a penalty and k vary.

python examples/overfitting.py [PICTURE.png]
"""

import sys
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import bayesfound as bf


def truth(x):
    return np.sin(2 * np.pi * x)


def polynomial(degree, table):
    return bf.Model(f"y ~ poly(x, {degree})", table, priors="flat").map()


def spline(lam, table):
    return bf.Model(f"y ~ s(x, k='all', lam={lam})", table, priors="flat").map()


def neighbours(k, table):
    return bf.knn("y ~ x", table, k=k)


# Each from stiff to supple.
knobs = {
    "degree": (polynomial, [1, 2, 3, 5, 7, 10, 14]),
    "λ": (spline, [1, 0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-7]),
    "k": (neighbours, [19, 13, 9, 5, 3, 2, 1]),
}
rng, noise = np.random.default_rng(1), 0.3
x = (np.arange(25) + rng.uniform(0.2, 0.8, 25)) / 25
sample, line = {"x": x, "y": truth(x) + rng.normal(0, noise, len(x))}, np.linspace(*x[[0, -1]], 400)

figure, panels = plt.subplots(2, 3, figsize=(13, 7.5), sharey="row", layout="constrained")
tables = {}
for (curves, errors), (knob, (learner, values)) in zip(panels.T, knobs.items(), strict=True):
    learners = {value: partial(learner, value) for value in values}
    table = bf.bias_variance(learners, truth=truth, x=x, noise=noise, repeats=100, seed=0)
    tables[knob] = table
    print(table.rename(index="{:g}".format).rename_axis(knob).round(3), end="\n\n")
    table.plot(errors)
    errors.set(xlabel=f"{knob} (effective degrees of freedom)", ylim=(0, 0.4))

    curves.plot(line, truth(line), "--", color="0.6", label="truth")
    shown = {"underfits": values[0], "least risk": table["risk"].idxmin(), "overfits": values[-1]}
    for (verdict, value), color in zip(shown.items(), ["C0", "black", "C1"], strict=True):
        fitted = learners[value](sample).predict({"x": line})["estimate"]
        curves.plot(line, fitted, color=color, label=f"{knob} = {value:g}: {verdict}")
    curves.plot(x, sample["y"], "k.")
    curves.set(title=learner.__name__.capitalize(), xlabel="x", ylabel="y", ylim=(-2, 2))
    curves.legend(frameon=False, loc="lower left")

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "overfitting.png")
figure.savefig(picture, dpi=80)
print(f"The fits and their errors are drawn in {picture}")
