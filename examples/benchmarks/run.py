"""Time bayesfound beside its peers, after checking that the answers agree.

    python examples/benchmarks/run.py --peers PYTHON [SECTION ...]

PYTHON has requirements.txt installed. R needs mgcv, lme4, glmmTMB, rstanarm, MASS and jsonlite.
Standard output is a Markdown table, and standard error has the other peers and the checks.
"""

import argparse
import importlib
import sys
import tempfile
from pathlib import Path

# By module. They are imported late, since each measurement's new process imports this file.
SECTIONS = {
    "first_calls": ["ten_models"],
    "posteriors": ["gaussian", "families", "own_program"],
    "modes": ["reml", "groups", "least_squares"],
    "responses": ["response_modes", "response_posteriors"],
    "learners": ["neighbours", "lasso", "machine", "local"],
    "interfaces": ["predict", "command", "report"],
    "estimands": ["contrast", "poststratify"],
    "sizes": ["scaling", "streaming", "many_fits"],
}

if __name__ == "__main__":
    homes = {section: module for module, own in SECTIONS.items() for section in own}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(homes))
    parser.add_argument("--peers", default=sys.executable, metavar="PYTHON")
    options = parser.parse_args()
    print("| Task | bayesfound | Best peer | Result | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for section in options.sections or homes:
            getattr(importlib.import_module(homes[section]), section)(options, Path(scratch))
