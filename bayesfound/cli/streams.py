"""The command's standard streams, either of which may be closed, full or no longer read."""

import io
import os
import sys
from contextlib import suppress
from typing import TextIO

from bayesfound.base.errors import BayesfoundError


class ReaderLeft(Exception):
    """The reader, such as head, has seen enough.

    This is no OSError, which argparse would swallow and a file's reader would take for its own.
    """


class Output(io.TextIOBase):
    """Standard output, on which a write either goes through whole or raises."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def write(self, text: str) -> int:
        if not text:
            return 0
        if self._stream is None:
            raise BayesfoundError("Cannot write the output: it is closed. Redirect it to a file.")
        try:
            self._stream.write(text)
            self._stream.flush()
        except BrokenPipeError as error:
            raise ReaderLeft from error
        except OSError as error:
            raise BayesfoundError(
                f"Cannot write the output: {error.strerror or error}. Check where it is "
                "redirected to, and the free space there."
            ) from error
        return len(text)


def buffer_output() -> None:
    """Give standard output UTF-8 and a buffer. Without one, Python ignores a short write."""
    if sys.stdout is not None:
        sys.stdout = open(sys.stdout.fileno(), "w", encoding="utf-8", closefd=False)  # noqa: SIM115


def tell(kind: str, message: str) -> None:
    """Write one line to standard error. If that fails there is nobody to tell."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(f"bayesfound: {kind}: {' '.join(message.split())}", file=sys.stderr)


def drop_unwritten() -> None:
    """Discard what a failed write left in a buffer, or Python would try it again as it exits."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
