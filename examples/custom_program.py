"""A NumPyro program of one's own, with a smooth inside: diabetes, when some cases go undiagnosed.

The chance of a "yes" is a prevalence times an uncertain rate of diagnosis, which no formula says.

python examples/custom_program.py [REPORT.html]
"""

import sys
from pathlib import Path

import jax
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bayesfound as bf

people = pd.read_csv(Path(__file__).parent / "data" / "diabetes.csv")
by_age = people["diabetes"].eq("yes").groupby(people["age"]).agg(["size", "sum"]).reset_index()
curve = bf.Smooth("s(age, k=10)", by_age)


def diagnosed(rows, asked=1, said_yes=None):
    level = numpyro.sample("level", dist.Normal(-2, 2))
    # Suppose that about three cases in four are diagnosed. The survey itself cannot tell.
    rate = numpyro.sample("rate", dist.Beta(75, 25))
    log_odds = level + curve.sample("f", rows)
    prevalence = numpyro.deterministic("prevalence", jax.nn.sigmoid(log_odds))
    numpyro.sample("said_yes", dist.Binomial(asked, rate * prevalence), obs=said_yes)


program = bf.Program(diagnosed, by_age, by_age["size"].to_numpy(), by_age["sum"].to_numpy())
posterior = program.sample(seed=0, target_accept=0.98)
print(posterior)

ages = pd.DataFrame({"age": [30, 50, 70]})
print(f"\nPrevalence\n{ages.join(posterior.predict(ages, site='prevalence').round(3))}\n")

path = posterior.report(sys.argv[1] if len(sys.argv) > 1 else "program.html")
print(f"The report, with MAP against MCMC, is in {path}")
