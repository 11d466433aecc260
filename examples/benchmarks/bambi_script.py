"""What a Bambi user would run in place of `bayesfound fit mcycle.csv "accel ~ s(times)"`."""

import sys

import arviz as az
import bambi
import pandas as pd

if __name__ == "__main__":
    model = bambi.Model("accel ~ hsgp(times, m=20, c=1.5)", pd.read_csv(sys.argv[1]))
    print(az.summary(model.fit(chains=4, progressbar=False)))
