"""What a Bambi user would run in place of `bayesfound fit mcycle.csv "accel ~ s(times)"`.

Bambi's default priors flatten this curve. A second argument asks for priors on the data's scale.
"""

import sys

import arviz as az
import bambi
import pandas as pd

TERM = "hsgp(times, m=20, c=1.5)"

if __name__ == "__main__":
    own = {
        "sigma": bambi.Prior("HalfNormal", sigma=50),
        "ell": bambi.Prior("LogNormal", mu=1.5, sigma=1),
    }
    priors = {TERM: own} if sys.argv[2:] else None
    model = bambi.Model(f"accel ~ {TERM}", pd.read_csv(sys.argv[1]), priors=priors)
    print(az.summary(model.fit(chains=4, progressbar=False)))
