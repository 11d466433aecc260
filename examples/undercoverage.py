"""On a small sample, intervals that plug in the best smoothing are too narrow.

python examples/undercoverage.py [PICTURE.png]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import bayesfound as bf


def truth(x):
    return np.sin(2 * np.pi * x)


rng, repeats = np.random.default_rng(0), 200
x, line = np.linspace(0, 1, 12), pd.DataFrame({"x": np.linspace(0, 1, 60)})
wanted = truth(line["x"])

covered, example = {"MAP": [], "posterior": []}, None
for seed in range(repeats):
    sample = {"x": x, "y": truth(x) + rng.normal(0, 0.7, len(x))}
    model = bf.Model("y ~ s(x, k=8)", sample)
    mode = model.map()
    bands = {"MAP": mode.predict(line), "posterior": model.sample(seed=seed).predict(line)}
    for name, band in bands.items():
        covered[name].append(wanted.between(band["lower"], band["upper"]))
    if example is None and mode.edf.sum() < 2.01:
        example = sample, bands

coverage = pd.DataFrame({name: np.mean(each, axis=0) for name, each in covered.items()}, line["x"])
print(f"How often the 95% interval holds the true mean, over {repeats} samples of {len(x)} rows")
print(coverage.mean().round(3).to_string())

figure, (one, many) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
sample, bands = example
for (name, band), color in zip(bands.items(), ["C1", "C0"], strict=True):
    one.fill_between(line["x"], band["lower"], band["upper"], color=color, alpha=0.2, linewidth=0)
    one.plot(line["x"], band["estimate"], color=color, label=name)
    many.plot(coverage[name], color=color, label=f"{name}: {coverage[name].mean():.0%} in all")
one.plot(line["x"], wanted, "--", color="0.3", label="truth")
one.plot(x, sample["y"], "k.")
one.set(title="A sample whose best smoothing is a straight line", xlabel="x", ylabel="y")
many.axhline(0.95, color="0.3", linestyle=":", label="promised")
many.set(
    title=f"Coverage over {repeats} samples", xlabel="x", ylabel="share of intervals", ylim=(0.5, 1)
)
one.legend(frameon=False)
many.legend(frameon=False, loc="lower center")

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "undercoverage.png")
figure.savefig(picture, dpi=80)
print(f"\nThe intervals are drawn in {picture}")
