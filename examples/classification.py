"""Who has been told that they have diabetes? A classifier that says how sure it is.

python examples/classification.py [PICTURE.png]
"""

import sys
import warnings
from pathlib import Path

import pandas as pd

import bayesfound as bf

data = pd.read_csv(Path(__file__).parent / "data" / "diabetes.csv")
held_out = data.sample(frac=0.25, random_state=0)
training = data.drop(held_out.index)
# One held-out adult has a larger waist than any in training.
warnings.filterwarnings("ignore", "Extrapolating")

formulas = {
    "lines": "diabetes ~ sex + age + waist",
    "curves": "diabetes ~ sex + s(age, k=10) + s(waist, k=10) + ti(age, waist, k=4)",
}
fits = {
    name: bf.Model(formula, training, family="bernoulli").sample(seed=0)
    for name, formula in formulas.items()
}
posterior = fits["curves"]
print(posterior)

print(f"\nLog score of {len(held_out):,} held-out adults (higher is better)")
for name, fit in fits.items():
    print(f"{name:>6}: {fit.log_density(held_out).sum():.1f}")

print("\nPredicted and observed shares, by fifth of predicted risk")
risk = posterior.predict(held_out)["estimate"]
shares = pd.DataFrame({"predicted": risk, "observed": held_out["diabetes"] == "yes"})
print(shares.groupby(pd.qcut(risk, 5, labels=range(1, 6)).rename("fifth")).mean().round(3))

print("\nProbabilities for three women, with 95% intervals")
women = pd.DataFrame({"sex": "female", "age": [30, 60, 60], "waist": [90, 90, 130]})
print(women.join(posterior.predict(women).round(3)).to_string(index=False))

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "classification.png")
posterior.plot().savefig(picture, dpi=110)
print(f"\nThe terms are drawn in {picture}")
