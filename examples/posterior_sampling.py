"""Draw from a posterior, answer a question with the draws, and keep the fit for tomorrow.

python examples/posterior_sampling.py [FIT.nc]
"""

import sys
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd

import bayesfound as bf

data = pd.read_csv(Path(__file__).parent / "data" / "heights.csv")
model = bf.Model("log(height) ~ sex + s(age, by=sex)", data)
posterior = model.sample(draws=1000, chains=4, seed=0)
print(posterior.verdict)
print(az.summary(posterior.to_arviz(), var_names=["coef", "sigma", "tau"]))

print("\nBoys' log height less girls', with a band that holds at all these ages at once")
gap = posterior.effect("age", at=range(2, 20, 2), by="sex", relative_to="female", simultaneous=True)
print(gap.round(3))

# Any function of the draws has a posterior too.
print("\nThe age by which growth has slowed to 1 cm a year")
ages = np.arange(8, 19.1, 0.1)
for sex in ("female", "male"):
    heights = np.exp(posterior.predict_draws({"age": ages, "sex": sex}).to_numpy())
    is_growing = np.gradient(heights, ages, axis=-1) > 1
    slowed = ages[0] + 0.1 * np.cumprod(is_growing, axis=-1).sum(axis=-1)
    lower, middle, upper = np.quantile(slowed, [0.025, 0.5, 0.975])
    print(f"{sex:>6}: {middle:.1f} ({lower:.1f} to {upper:.1f})")

path = Path(sys.argv[1] if len(sys.argv) > 1 else "heights.nc")
posterior.save(path)
print(f"\nSaved in {path}. Loaded again, it predicts for a boy of ten:")
print(bf.load(path).predict({"age": [10], "sex": ["male"]}))
