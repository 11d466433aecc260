"""The ``bayesfound`` command."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

import bayesfound as bf
from bayesfound.cli import commands
from bayesfound.cli.arguments import build_parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if arguments is None:  # Only then is the process ours to configure.
        gc.freeze()  # What was imported is never garbage, and searching it slows even the exit.
        _cache_compiled_code()
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]

    def notes() -> list[str]:
        own = (str(w.message) for w in caught if issubclass(w.category, bf.BayesfoundWarning))
        return list(dict.fromkeys(own))

    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", bf.BayesfoundWarning)
            printed = getattr(commands, options.command)(options, notes)
        sys.stdout.write(printed)
        sys.stdout.flush()
    except bf.BayesfoundError as error:
        print(f"bayesfound: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    # On a terminal, a fit's print-out has just shown its own.
    is_shown = options.command == "fit" and not options.json and sys.stdout.isatty()
    for note in () if is_shown else notes():
        print(f"bayesfound: warning: {note}", file=sys.stderr)
    return 0


def _cache_compiled_code() -> None:
    """Keep compiled kernels between runs, unless the user has configured JAX's cache."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "bayesfound"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
