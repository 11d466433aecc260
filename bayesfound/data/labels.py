"""Labels keep their identity: which spellings are missing, and which known label a new one is."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from decimal import Decimal
from itertools import compress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from bayesfound.base.errors import BayesfoundError

NOT_A_NUMBER = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "n.a."}
NOT_A_NUMBER |= {".", "..", "-", "--", "–", "—", "?"}
_NEVER_LABELS = {"", "N/A", "n/a", "N/a", "#N/A", "#n/a", "<NA>", "NaN", "nan", "NaT", "NULL"}
_NUMERAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?")
_REGIONS = re.compile("EU|EMEA|APAC|LATAM")
_CODE = re.compile("(?!NO|OK)[A-Z]{2}")
_BESIDE_NULL = re.compile(r"(?i)wt|wild.?type|het(ero.*)?|mut(ant)?|alt(ernat.*)?|non.?null")
_MANY = 1000
_VOWEL = re.compile(r"(?i)[aeiouy]|[^\x00-\x7f]")
_CODE_LETTERS, _ABBREVIATION_LETTERS = 4, 2  # The most that each has.
_WORDS_SHARE = 0.9


def read_labels(
    text: pd.Series,
    in_file: bool,
    known: Sequence[str] = (),
    quotes_text: bool = False,
    are_numbers: bool = False,
) -> pd.Categorical:
    """Return labels, as spelled among the `known`. `are_numbers`: they never had a spelling."""
    labels = pd.Categorical(text)
    given, exact = labels.categories.tolist(), set(known)
    spelled, absent = given, {""}
    if in_file:
        spelled = [x if x in exact else _tidy(x) for x in given]
        absent = _missing_among({*spelled, *known}) - ({"NA"} if quotes_text else set())
        if known and all(map(_NUMERAL.fullmatch, known)):
            absent |= {label for label in spelled if label.lower() in NOT_A_NUMBER}
    absent -= exact
    if known and (new := _perhaps_known(set(spelled) - exact - absent, known)):
        meant = _meant(new, known, are_numbers)
        spelled = [meant.get(label, label) for label in spelled]
    if spelled == given:
        return labels.remove_categories(sorted(absent.intersection(given)))
    levels = pd.Index(sorted(set(spelled) - absent), dtype="str")
    return pd.Categorical.from_codes(
        np.append(levels.get_indexer(spelled), -1)[labels.codes], levels
    )


def refuse_near_duplicates(name: str, labels: Iterable[str]) -> None:
    """Male and male are probably one level, but AA and Aa are two."""
    seen: dict[str, str] = {}
    for label in labels:
        if (twin := seen.setdefault(_fold(label), label)) != label:
            raise BayesfoundError(
                f"Column {name!r} has both {twin!r} and {label!r}. If they are one level, spell "
                f"them alike; if they are two, write C({name})."
            )


def refuse_near_misses(name: str, new: Collection[str], known: Collection[str]) -> None:
    """AB may be the known ab mistyped, or another id, unless the known show that case matters."""

    if not (new := _perhaps_known(new, known)):
        return

    def unpadded(label: str) -> str:
        return re.sub(r"(?<![\d.])0+(?=\d)", "", label)

    changes = [c for c in (_fold, unpadded) if len(set(map(c, known))) == len(known)]
    if 2 * sum(not _is_plainly_cased(label) for label in known) > len(known):
        changes = [change for change in changes if change is not _fold]

    def loosely(label: str) -> str:
        for change in changes:
            label = change(label)
        return label

    near = {loosely(label): label for label in known}
    for label in new:
        if twin := near.get(loosely(label)):
            raise BayesfoundError(
                f"{name} has {label!r}, which differs from the known group {twin!r} only in letter "
                f"case, spaces or leading zeros. If it is that group, write {twin!r}. If it is a "
                "new one, give it a label that differs by more, or use groups='new'."
            )


def joined_labels(parts: Sequence[pd.Index]) -> pd.Index:
    """Join several columns' labels with colons. If two would then be alike, quotes part them."""
    rows = list(zip(*(own.astype(str) for own in parts), strict=True))
    if len({":".join(row) for row in rows}) < len(set(rows)):
        quoted = {x: json.dumps(x, ensure_ascii=False) for row in rows for x in row}
        rows = [tuple(quoted[x] if re.search('[:"]', x) else x for x in row) for row in rows]
    return pd.Index([":".join(row) for row in rows])


def _missing_among(labels: set[str]) -> set[str]:
    """NA is North America or Namibia among codes, and null is a genotype or a hypothesis."""
    absent = {*_NEVER_LABELS, "NA", "na", "null"} & labels
    if absent <= _NEVER_LABELS:
        return absent
    others = labels - absent
    are_codes = all(re.fullmatch("[A-Z]{1,5}", x) for x in others)
    if any(_REGIONS.fullmatch(x) or (are_codes and _CODE.fullmatch(x)) for x in others):
        absent.discard("NA")
    if others and all(x.islower() and _CODE.fullmatch(x.upper()) for x in others - {"no"} or "-"):
        absent.discard("na")
    return absent - {"null"} if any(map(_BESIDE_NULL.fullmatch, others)) else absent


def _perhaps_known(new: Collection[str], known: Collection[str]) -> Collection[str]:
    """Among many labels, rule out at once those that are nothing like any known one."""
    if not new or len(known) < _MANY:
        return new
    keys = pc.utf8_lower(pc.utf8_normalize(pa.array([*new, *known]), "NFKD"))
    for pattern in (r"^(.*\.\d*?)0+\s*$|[ t]00:00:00$", r"(^|\D)0+", r"()[\s.]"):
        keys = pc.replace_substring_regex(keys, pattern, r"\1")
    return list(compress(new, pc.is_in(keys[: len(new)], keys[len(new) :]).to_pylist()))


def _meant(new: Collection[str], known: Sequence[str], are_numbers: bool) -> dict[str, str]:
    """Match new labels by each way of reading them under which the known stay distinct."""
    readings: list[Callable[[str], Hashable]] = [_tidy, _as_number if are_numbers else _unsuffixed]
    meant: dict[str, str] = {}
    for reading in readings + [_fold] * _are_words(known):
        if len(same := {reading(label): label for label in known}) == len(known):
            meant |= {x: same[reading(x)] for x in new if x not in meant and reading(x) in same}
    return meant


def _tidy(label: str) -> str:
    return unicodedata.normalize("NFC", label.strip())


def _unsuffixed(label: str) -> str:
    """A program writes 1 as 1.0 once a value is missing, and a day as its midnight."""
    return re.sub(r"^(-?\d+)\.0$|^([\d-]{10})[ T]00:00:00$", r"\1\2", label.strip())


def _as_number(label: str) -> Decimal | str:
    label = {"True": "1", "False": "0"}.get(label, label)
    return Decimal(label) if _NUMERAL.fullmatch(label) else label


def _fold(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().rstrip(".").split())


def _is_plainly_cased(label: str) -> bool:
    words = re.findall(r"[^\W_]+", label)
    return all(x in (x.lower(), x.upper(), x.capitalize()) for x in words)


def _are_words(labels: Sequence[str]) -> bool:
    """Whether they are names such as Köln or low, in which case means nothing, and not ids."""
    lengths = set(map(len, labels))
    is_prose = max(lengths) > _CODE_LETTERS or len(lengths) > 1 or all(map(str.istitle, labels))
    words = sum(
        bool(_VOWEL.search(x)) and not re.search(r"\d", x) and _is_plainly_cased(x) for x in labels
    )
    return is_prose and max(lengths) > _ABBREVIATION_LETTERS and words >= _WORDS_SHARE * len(labels)
