"""The file: ArviZ's groups, and beside them a group that holds the fit itself."""

import hashlib
import io
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesfound.base.errors import BayesfoundError
from bayesfound.data.atomic import replacing
from bayesfound.data.table import Table, Withheld
from bayesfound.families.custom import supplying
from bayesfound.io.codec import decode, encode
from bayesfound.io.format_1 import as_format_2
from bayesfound.model.predictor import Predictor
from bayesfound.version import __version__

if TYPE_CHECKING:
    import h5py
    import xarray as xr

FORMAT = 2
_GROUP = "bayesfound"


def write(
    fit: object, groups: dict[str, "xr.Dataset"], path: str | os.PathLike[str], data: bool
) -> None:
    import h5py
    import xarray as xr

    def substitute(item: Any) -> Any:
        if isinstance(item, Predictor) and not data:
            return item.withheld()
        if not isinstance(item, Table):
            return item
        return item.whole if data else Withheld(item.types, len(item))

    objects, vectors = encode(fit, substitute)
    vectors["objects"] = np.frombuffer(json.dumps(objects, allow_nan=False).encode(), np.uint8)
    own = xr.Dataset({name: (f"{name}_entry", values) for name, values in vectors.items()})
    tree = xr.DataTree.from_dict({**groups, _GROUP: own})
    tree.attrs.update(bayesfound_format=FORMAT, bayesfound_version=__version__)
    # HDF5 can crash the interpreter when a write fails, so it never meets the disk.
    with replacing(path) as draft, io.BytesIO() as image:
        tree.to_netcdf(image, engine="h5netcdf")
        with h5py.File(image, "r+") as file:
            file.attrs["sha256"] = np.bytes_(_digest(file))
        draft.write_bytes(image.getvalue())


def load(path: str | os.PathLike[str], family: object = None) -> Any:
    """Return the fit that ``fit.save(path)`` wrote. No code in the file is run.

    So a fit of a ``bf.Family`` needs that `family` again.
    """
    import h5py

    if not isinstance(path, str | os.PathLike):
        raise BayesfoundError(f"load() takes a saved fit's path, not a {type(path).__name__}.")
    try:
        stream = Path(path).expanduser().open("rb")
    except OSError as error:
        raise BayesfoundError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        with stream, h5py.File(stream, "r") as file:
            number = _checked_format(path, file.attrs.get("bayesfound_format"))
            if np.bytes_(file.attrs["sha256"]).decode() != _digest(file):
                raise ValueError("its contents do not match their checksum")
            vectors = {
                name: values[()]
                for name, values in file[_GROUP].items()
                if not name.endswith("_entry")
            }
        objects = json.loads(vectors.pop("objects").tobytes())
        with supplying(family):
            return decode(*as_format_2(objects, vectors) if number == 1 else (objects, vectors))
    except BayesfoundError:
        raise
    except Exception as error:  # Damage can surface anywhere, and as anything.
        reason = " ".join(str(error).split()).rstrip(".")
        raise BayesfoundError(
            f"{path} is damaged, or is not a saved fit ({reason}). Restore it from a copy, or fit "
            "and save again."
        ) from error


def _checked_format(path: object, found: Any) -> int:
    if found is None:
        raise BayesfoundError(
            f"{path} holds no bayesfound fit. Open a file that fit.save() wrote; for other netCDF "
            "files use xarray.open_datatree."
        )
    if (number := int(np.ravel(found)[0])) > FORMAT:
        raise BayesfoundError(
            f"{path} was saved in format {number} by a newer bayesfound, and this one reads "
            f"formats up to {FORMAT}. Upgrade the package."
        )
    return number


def _digest(file: "h5py.File") -> str:
    """Hash every array of numbers, ArviZ's included."""
    digest = hashlib.sha256()

    def add(name: str, node: Any) -> None:
        if getattr(node, "dtype", np.dtype(object)).kind in "fiu" and node.id.get_storage_size():
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(node[()]).data)

    file.visititems(add)
    return digest.hexdigest()
