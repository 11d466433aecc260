"""How tall are children at each age? One smooth curve for each sex, from survey data.

python examples/growth.py [PICTURE.png]
"""

import sys
from pathlib import Path

import pandas as pd

import bayesfound as bf

data = pd.read_csv(Path(__file__).parent / "data" / "heights.csv")

# Heights spread in proportion to their mean, so their logarithm has nearly constant noise.
model = bf.Model("log(height) ~ sex + s(age, by=sex)", data)
posterior = model.sample(seed=0)
print(model, posterior, sep="\n\n")

print("\nThe middle 95% of heights, in cm")
ages = pd.DataFrame({"age": [6, 6, 11, 11, 16, 16], "sex": ["female", "male"] * 3})
bounds = posterior.predict(ages, kind="observation")[["lower", "upper"]]
print(ages.join(bounds.apply("exp").round(1)).to_string(index=False))

print("\nCurves against straight lines, by leave-one-out score (higher is better)")
lines = bf.Model("log(height) ~ sex * age", data).sample(seed=0)
for name, fit in {"curves": posterior, "lines": lines}.items():
    loo = fit.loo()
    print(f"{name:>6}: {loo.elpd:.0f} ± {loo.se:.0f}, largest Pareto k {loo.pareto_k.max():.2f}")

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "growth.png")
posterior.plot().savefig(picture, dpi=110)
print(f"\nThe terms are drawn in {picture}")
