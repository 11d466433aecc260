"""The ``bayesfound`` command."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path

import jax

from bayesfound.base.errors import BayesfoundError, BayesfoundWarning
from bayesfound.cli import commands, streams
from bayesfound.cli.arguments import build_parser

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is not None:  # Then the process is not ours to configure.
        return _status(arguments)
    gc.freeze()  # What was imported is never garbage, and searching it slows even the exit.
    _cache_compiled_code()
    streams.buffer_output()
    try:
        if (status := _status(sys.argv[1:])) == _INTERRUPTED:
            os._exit(status)  # An ordinary exit would wait for any compilation to end.
        return status
    finally:
        streams.drop_unwritten()


def _status(arguments: Sequence[str]) -> int:
    try:
        with redirect_stdout(streams.Output(sys.stdout)):
            _run(arguments)
    except BayesfoundError as error:
        streams.tell("error", str(error))
        return 2
    except streams.ReaderLeft:
        return 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _run(arguments: Sequence[str]) -> None:
    options = build_parser().parse_args(arguments)

    def notes() -> list[str]:
        own = (str(w.message) for w in caught if issubclass(w.category, BayesfoundWarning))
        return list(dict.fromkeys(own))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BayesfoundWarning)
        printed = getattr(commands, options.command)(options, notes)
    sys.stdout.write(printed)
    # On a terminal, a fit's print-out has just shown its own.
    is_shown = options.command == "fit" and not options.json and sys.stdout.isatty()
    for note in () if is_shown else notes():
        streams.tell("warning", note)


def _cache_compiled_code() -> None:
    """Keep compiled kernels between runs, unless the user has configured JAX's cache."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with suppress(RuntimeError):  # The user has no home.
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            jax.config.update("jax_compilation_cache_dir", str(home / "bayesfound"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
