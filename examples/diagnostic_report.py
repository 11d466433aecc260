"""Let the checks find what is wrong with a model, follow their remedies, and write the report.

python examples/diagnostic_report.py [REPORT.html]
"""

import sys
from pathlib import Path

import pandas as pd

import bayesfound as bf

data = pd.read_csv(Path(__file__).parent / "data" / "heights.csv")

first = bf.Model("height ~ sex + age", data).sample(seed=0).check()
print(f"Straight lines with constant noise\n{first}\n")

formulas = ["height ~ sex + s(age, by=sex)", "sigma ~ s(age)"]
posterior = bf.Model(formulas, data).sample(seed=0)
second = posterior.check()
print(f"Curves, and noise that changes with age\n{second}\n")

path = posterior.report(sys.argv[1] if len(sys.argv) > 1 else "report.html")
print(f"The full report is in {path}")
