"""Road deaths in 48 US states, 1982 to 1988: counts with groups and an offset.

python examples/counts.py [PICTURE.png]
"""

import sys
from pathlib import Path

import pandas as pd

import bayesfound as bf

data = pd.read_csv(Path(__file__).parent / "data" / "road_deaths.csv")
# Nebraska's mileage for 1984 is over three times that of the years around it.
data = data.query("state != 'NE' or year != 1984").assign(time=lambda rows: rows["year"] - 1985)

# The offset makes this a model of deaths per mile. Each state has its own level and trend.
formula = "deaths ~ time + s(unemployment) + (1 + time|state) + offset(log(miles))"
fits = {
    family: bf.Model(formula, data, family=family).sample(seed=0)
    for family in ("poisson", "negative_binomial")
}
posterior = fits["negative_binomial"]
print(posterior)

print("\nShare of the counts inside their 80% predictive intervals")
for family, fit in fits.items():
    bounds = fit.predict(kind="observation", prob=0.8)
    print(f"{family:>18}: {data['deaths'].between(bounds['lower'], bounds['upper']).mean():.0%}")

print("\nDeaths in 1988 for 10 billion miles, at 6% unemployment")
new = {"state": ["MA", "NM"], "time": 3, "unemployment": 6.0, "miles": 10_000}
rates = [
    posterior.predict(new).set_axis(new["state"]),
    posterior.predict(new, groups="zero").head(1).set_axis(["a typical state"]),
    posterior.predict(new, groups="new").head(1).set_axis(["a state not seen"]),
]
print(pd.concat(rates).round().astype(int))

picture = Path(sys.argv[1] if len(sys.argv) > 1 else "counts.png")
posterior.plot().savefig(picture, dpi=110)
print(f"\nThe terms are drawn in {picture}")
