"""Dates and times as days from 1970-01-01 UTC, in the training rows' zone and order."""

from collections.abc import Collection
from datetime import timedelta, timezone, tzinfo

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.data.table import SEVERAL_ZONES, ColumnType, name_rows

CLOCK = r"(\d{1,2}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([AaPp])\.?[Mm]\.?)?"
_TIME = r"([T ,]+\d{1,2}:\d{2}.*)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[A-Za-z]*\.?"
_YEAR_FIRST = rf"\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}|\d{{4}}-(0[1-9]|1[0-2])"
YEAR_LAST = rf"\d{{1,2}}[-/.]\d{{1,2}}[-/.](\d{{4}}|\d{{2}}){_TIME}"
_NAMED_MONTH = (
    rf"([A-Za-z]+, )?(\d{{1,2}}\.?[- ]?{_MONTH}|{_MONTH} \d{{1,2}}),?[- ]?(\d{{4}}|\d{{2}}){_TIME}"
)
DATE = f"{_YEAR_FIRST}|{YEAR_LAST}|{_NAMED_MONTH}"
_SEASON, _DILUTION = r"\d{4}[-/]\d\d", r"1:[1-9]\d*"
LOOKALIKE = f"{_SEASON}|{_DILUTION}"
_VERSION = r"([1-9]|1[0-2])\.[1-9]?\d\.[1-9]\d"
# Two-digit years are read as 1970 to 2039.
_UNSURE_CENTURY = rf"(\d{{1,2}}[-/.]\d{{1,2}}[-/.]|.*{_MONTH}[- ]?(\d{{1,2}},? )?)[456]\d{_TIME}"
_BEFORE_ZONE = r"^[^:]*(:[\d:.,]*\s*([AaPp][Mm])?\s*)?"


def read_times(name: str, times: pd.Series, trained: ColumnType | None) -> tuple[ColumnType, Array]:
    """Read a column of date or time objects."""
    if times.dtype == object:
        zones = times.map(lambda time: getattr(time, "tzinfo", None))
        is_bare, found = zones.isna() & times.notna(), set(map(_zone_name, zones.dropna().unique()))
    else:
        zone = getattr(times.dtype, "tz", None)
        is_bare, found = times.notna() & (zone is None), {_zone_name(zone)} if zone else set()
    zone, values = _days(name, pd.to_datetime(times, utc=True), is_bare, found, trained)
    return ColumnType("date", zone=zone), values


def read_dates(
    name: str, cells: pd.Series, dayfirst: bool | None, trained: ColumnType | None
) -> tuple[ColumnType, Array]:
    """Read text that matches `DATE`. A day that does not exist is NaN."""
    codes, uniques = pd.factorize(cells)
    rows, spelled = cells.index[~cells.duplicated().to_numpy()], pd.Series(uniques)
    if (unsure := spelled.str.fullmatch(_UNSURE_CENTURY)).any():
        raise BayesfoundError(
            f"Column {name!r} holds the date {spelled[unsure].iloc[0]!r}, whose century is "
            "unclear. Write years with four digits."
        )
    if dayfirst is None and not trained and spelled.str.fullmatch(_VERSION).all():
        raise BayesfoundError(
            f"Column {name!r} holds {spelled[0]!r}, which could be a date or a version number. "
            f"Write C({name}) for a factor, or write dates as 2024-03-31."
        )
    if (year_last := spelled.str.fullmatch(YEAR_LAST)).any():
        parts = spelled[year_last].str.extract(r"^(\d+)([-/.])(\d+)[-/.](\d{4}|\d{2})(.*)$")
        first, separator, second, year, time = (parts[i] for i in range(5))
        if dayfirst is None:
            usual = trained.dayfirst if trained else None
            dayfirst = _is_day_first(name, first, separator, second, spelled, usual)
        day, month = (first, second) if dayfirst else (second, first)
        century = np.where(year.str.len() == 4, "", np.where(year < "69", "20", "19"))
        # Spelled year first, since pandas swaps day and month where the order asked for fails.
        spelled[year_last] = year.radd(century.astype(object)) + "-" + month + "-" + day + time
    parsed = pd.to_datetime(spelled, format="mixed", errors="coerce", utc=True)
    endings = spelled.str.replace(_BEFORE_ZONE, "", regex=True)[parsed.notna()]
    zones = {i: pd.Timestamp(spelled[i]).tzinfo for i in endings.drop_duplicates().index}
    bare = [endings[i] for i, zone in zones.items() if zone is None]
    is_bare = endings.isin(bare).reindex(spelled.index, fill_value=False)
    found = {_zone_name(zone) for zone in zones.values() if zone}
    zone, values = _days(name, parsed.set_axis(rows), is_bare, found, trained)
    return ColumnType("date", zone=zone, dayfirst=dayfirst), values[codes]


def read_clocks(cells: pd.Series) -> Array:
    """Read text that matches `CLOCK` as shares of a day."""
    parts = cells.str.extract(CLOCK)
    times, half = parts[[0, 1, 2]].astype(float).fillna(0), parts[3].str.lower()
    times[0] = times[0].mask(half.isin(["a", "p"]), times[0] % 12 + 12 * half.eq("p"))
    return times.to_numpy() @ [3600, 60, 1] / 86_400


def are_lookalikes(distinct: pd.Series) -> bool:
    """Whether they are seasons such as 2009-10 or dilutions such as 1:20, and not times."""
    if distinct.str.fullmatch(_SEASON).all():
        return len(distinct) > 1 and all((int(x[:4]) + 1) % 100 == int(x[5:]) for x in distinct)
    if not distinct.str.fullmatch(_DILUTION).all():
        return False
    parts = np.sort(distinct.str[2:].astype(float))
    return len(parts) > 1 and bool((parts[1:] >= 2 * parts[:-1]).all())


def common_zone(name: str, zones: Collection[str | None]) -> str | None:
    """Return the zone of a column whose times have these. None stands for having none."""
    if None in zones and (others := set(zones) - {None, "UTC"}):
        raise BayesfoundError(
            f"Column {name!r} has times with a zone, such as {min(map(str, others))}, and times "
            "without one. Give them all a zone."
        )
    named = set(zones) - {None}
    return SEVERAL_ZONES if len(named) > 1 else next(iter(named), None)


def _days(
    name: str, times: pd.Series, bare: pd.Series, zones: set[str], trained: ColumnType | None
) -> tuple[str | None, Array]:
    """`times` are in UTC, as if the `bare` ones, which have no zone, had been."""
    is_bare, stamps = bare.to_numpy(bool), times.dt.tz_convert(None).to_numpy()
    zone = trained.zone if trained else common_zone(name, [*zones, *[None] * int(is_bare.any())])
    if zone not in (None, "UTC") and is_bare.any():
        local, stamps = pd.DatetimeIndex(stamps[is_bare]), stamps.copy()
        reason, is_unclear = "the training rows had several", np.ones(len(local), bool)
        if zone != SEVERAL_ZONES:
            placed = local.tz_localize(zone, ambiguous="NaT", nonexistent="NaT")
            stamps[is_bare], is_unclear = placed.tz_convert(None), placed.isna()
            reason = f"the clocks of {zone} skip or repeat it"
        if is_unclear.any():
            first = int(np.argmax(is_unclear))
            row = name_rows(times.index[is_bare], [first])
            raise BayesfoundError(
                f"Column {name!r} holds {local[first]} in {row} with no time zone, and {reason}. "
                "Give it a zone or an offset, such as +01:00."
            )
    midnight, day = stamps.astype("datetime64[D]"), np.timedelta64(1, "D")
    return zone, (midnight - np.datetime64("1970-01-01")) / day + (stamps - midnight) / day


def _zone_name(zone: tzinfo) -> str:
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return name
    if (offset := zone.utcoffset(None)) is None:
        return SEVERAL_ZONES
    fixed = timezone(timedelta(minutes=round(offset.total_seconds() / 60)))
    return str(fixed).removeprefix("UTC") or "UTC"


def _is_day_first(
    name: str,
    first: pd.Series,
    separator: pd.Series,
    second: pd.Series,
    spelled: pd.Series,
    usual: bool | None,
) -> bool | None:
    """`usual` is the training rows' order. Return None if the order makes no difference."""
    first, second, is_dotted = first.astype(int), second.astype(int), (separator == ".").all()
    if (second > 12).any():
        return False
    if (first > 12).any() or usual or (is_dotted and usual is None):
        return True
    if (first == second).all() or (usual is False and not is_dotted):
        return usual
    raise BayesfoundError(
        f"Column {name!r} holds the date {spelled[(first != second).idxmax()]!r}, which could be "
        "day first or month first. Write dates as 2024-03-31, or say which: "
        "bf.File(path, dayfirst=True) or dayfirst=False, or --dates on the command line."
    )
