"""Ten different small models in one new process, import included, beside mgcv's ten modes.

Run as a script, it is that process: `python first_calls.py map|sample TABLE.csv MODELS.json`.
"""

import json
import sys
from pathlib import Path

ROWS, GROUPS, ROUNDS = 800, 20, 5
FITTED_ROWS = 20


def models(seed):
    """Return ten (family, formula) pairs, whose columns and knots vary with the seed."""
    import numpy as np

    rng = np.random.default_rng(seed)

    def formula(response, template):
        a, b, c, d = rng.permutation(list("abcd"))
        k, m, n = rng.integers(6, 16, 3)
        return f"{response} ~ " + template.format(a=a, b=b, c=c, d=d, k=k, m=m, n=n, t=k // 3 + 2)

    templates = [
        ("gaussian", "y", "{a} + {b} + {c}"),
        ("gaussian", "y", "s({a}, k={k}) + {b}"),
        ("gaussian", "y", "s({a}, k={k}) + s({b}, k={m}) + s({c}, k={n})"),
        ("gaussian", "y", "te({a}, {b}, k={t}) + {c}"),
        ("gaussian", "y", "s({a}, k={k}) + {b} + (1|g)"),
        ("bernoulli", "event", "{a} + {b} + {c} + {d}"),
        ("bernoulli", "event", "s({a}, k={k}) + s({b}, k={m})"),
        ("poisson", "count", "s({a}, k={k}) + {b}"),
        ("poisson", "count", "s({a}, k={k}) + s({b}, k={m}) + (1|g)"),
        ("negative_binomial", "bursts", "s({a}, k={k}) + {b}"),
    ]
    return [(family, formula(response, template)) for family, response, template in templates]


def table(seed):
    import numpy as np
    from workloads import additive

    event, count = (additive(ROWS, each, GROUPS, seed)["y"] for each in ("bernoulli", "poisson"))
    rng = np.random.default_rng(seed)
    bursts = rng.poisson((count + 0.5) * rng.gamma(3, 1 / 3, ROWS))
    return additive(ROWS, "gaussian", GROUPS, seed).assign(event=event, count=count, bursts=bursts)


def ten_models(options, folder):
    import compileall
    import importlib.util

    import numpy as np
    from measure import HERE, Measured, require_agreement, row, run_json, timed

    # As in an installed package. Each process starts without any compiled JAX code.
    compileall.compile_dir(Path(importlib.util.find_spec("bayesfound").origin).parent, quiet=1)
    files, seconds = (folder / "table.csv", folder / "models.json"), []
    for seed in range(ROUNDS):
        table(seed).to_csv(files[0], index=False)
        files[1].write_text(json.dumps(models(seed)))
        commands = [
            ("Rscript", HERE / "first_calls.R"),
            *((sys.executable, __file__, method) for method in ("map", "sample")),
        ]
        runs = [timed(lambda command=command: run_json(*command, *files)) for command in commands]
        (theirs, errors), peer = np.transpose(runs[0][1], (1, 0, 2)), Measured("mgcv", 0, 0, 0)
        for _, ours in runs[1:]:  # In standard errors. Our priors are the defaults, and not flat.
            require_agreement(peer, np.mean(np.abs(ours - theirs) / errors, axis=1).max(), 1)
        seconds.append([each for each, _ in runs])
    peer, *ours = np.median(seconds, axis=0)
    for label, own, most in zip(("modes", "posteriors"), ours, (2, 4), strict=True):
        cells = f"{own:.1f} s", f"mgcv's ten modes: {peer:.1f} s", f"{own / peer:.1f}× the time"
        row(f"Ten {label}, whole process", *cells, f"{most}×", own <= most * peer)


if __name__ == "__main__":
    import pandas as pd

    import bayesfound as bf

    method, data, fitted = sys.argv[1], pd.read_csv(sys.argv[2]), []
    for family, formula in json.loads(Path(sys.argv[3]).read_text()):
        fit = getattr(bf.Model(formula, data, family=family), method)()
        fit.summary()
        fitted.append(fit.predict(data.head(FITTED_ROWS), kind="link")["estimate"].tolist())
    print(json.dumps(fitted))
