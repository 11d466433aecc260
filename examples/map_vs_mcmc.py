"""Was MCMC needed? One model of diabetes, on thousands of people and on sixty.

python examples/map_vs_mcmc.py [PICTURE.png]
"""

import sys
from pathlib import Path

import pandas as pd

import bayesfound as bf

data = pd.read_csv(Path(__file__).parent / "data" / "diabetes.csv").sample(frac=1, random_state=0)
held_out, found = data.tail(1000), {}

# The verdict is about agreement. By luck, one small sample's scores can favour either fit.
for rows in (3000, 60):
    model = bf.Model("diabetes ~ sex + age + waist", data.head(rows), family="bernoulli")
    found[rows] = bf.map_vs_mcmc(model.map(), model.sample(seed=0), held_out)
    print(f"With {rows:,} people. {found[rows]}\n")

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "map_vs_mcmc.png")
found[60].plot().savefig(picture, dpi=110)
print(f"The second comparison is drawn in {picture}")
