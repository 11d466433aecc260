"""Three ways to predict a boy's height from his age, held side by side.

python examples/three_ways.py [PICTURE.png]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import bayesfound as bf

boys = pd.read_csv(Path(__file__).parent / "data" / "heights.csv").query("sex == 'male'")
training = boys.sample(120, random_state=1)
held_out = boys.drop(training.index)

curve = bf.Model("height ~ s(age)", training)
fits = {
    "5 neighbours": bf.knn("height ~ age", training, k=5),
    "local linear": bf.local("height ~ age", training),
    "line (MAP)": bf.Model("height ~ age", training).map(),
    "spline (MAP)": curve.map(),
    "spline (posterior)": curve.sample(seed=0),
}
print(f"Leave-one-out scores on the {len(training)} training rows")
print(bf.compare(fits)[["elpd", "se", "elpd_diff", "dse", "weight"]].round(2))

fits["stacked average"] = bf.average(fits)
print(f"\nOn {len(held_out):,} other boys")
scores = pd.DataFrame(
    {
        "root mean squared error": [bf.risk(fit, held_out) ** 0.5 for fit in fits.values()],
        "mean log density": [fit.log_density(held_out).mean() for fit in fits.values()],
    },
    list(fits),
)
print(scores.round(3))

ages = pd.DataFrame({"age": np.linspace(training["age"].min(), training["age"].max(), 300)})
figure, panels = plt.subplots(2, 3, figsize=(12, 7), sharex=True, sharey=True, layout="constrained")
for axes, (name, fit) in zip(panels.T.flat, fits.items(), strict=True):
    mean, boy = fit.predict(ages), fit.predict(ages, kind="observation")
    axes.fill_between(ages["age"], boy["lower"], boy["upper"], color="C0", alpha=0.12, linewidth=0)
    axes.fill_between(ages["age"], mean["lower"], mean["upper"], color="C0", alpha=0.3, linewidth=0)
    axes.plot(ages["age"], mean["estimate"])
    axes.plot(training["age"], training["height"], "k.", markersize=3)
    axes.text(0.04, 0.93, name, transform=axes.transAxes)
titles = "From the training rows", "From one fitted function", "By averaging"
for axes, title in zip(panels[0], titles, strict=True):
    axes.set_title(title)
figure.supxlabel("age (years), with 95% intervals for the mean and for a new boy")
figure.supylabel("height (cm)")

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "three_ways.png")
figure.savefig(picture, dpi=80)
print(f"\nThe fits are drawn in {picture}")
