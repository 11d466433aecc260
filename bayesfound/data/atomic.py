"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bayesfound.base.errors import BayesfoundError


def destination(path: str | os.PathLike[str]) -> Path:
    """Return where a path leads, having checked that a file can be put there."""
    if not isinstance(path, str | os.PathLike):
        raise BayesfoundError(f"Give the path of the file to write, not a {type(path).__name__}.")
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise BayesfoundError(f"Cannot write {path}: it is not a file. Give a file's name.")
    if not target.parent.is_dir():
        raise BayesfoundError(f"Cannot write {path}: its folder does not exist. Create it first.")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise BayesfoundError(f"Cannot write {path}: permission denied. Choose another path.")
    return target


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` once all has gone well."""
    target = destination(path)
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        draft.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, draft)
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise BayesfoundError(
            f"Cannot write {path}: {error.strerror or error}. Check the folder and its free space."
        ) from error
    finally:
        draft.unlink(missing_ok=True)
