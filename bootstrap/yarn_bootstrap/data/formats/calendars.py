"""Dates and times as text, and the calendar of Hive and Spark 2, which is Julian before 15 October 1582."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from yarn_bootstrap.data.blocks import Unreadable
from yarn_bootstrap.data.formats import nested

_PER_DAY = {"s": 86_400, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}
_ZEROS = {"s": ".000000000", "ms": "000000", "us": "000", "ns": ""}
_YEAR_0, _REFORM, _YEAR_1900, _YEAR_10000 = -719_528, -141_427, -25_567, 2_932_897  # in days since 1970


def has_date(kind: pa.DataType) -> bool:
    return pa.types.is_date(kind) or pa.types.is_timestamp(kind)


def _ticks(values: pa.Array) -> tuple[np.ndarray, int]:
    """With how many make a day. A null is 0."""
    is_days = pa.types.is_date32(values.type)
    ticks = values.view(pa.int32() if is_days else pa.int64()).fill_null(0).to_numpy().astype(np.int64)
    return ticks, 1 if is_days else _PER_DAY[getattr(values.type, "unit", "ms")]


def as_text(values: pa.Array) -> pa.Array:
    """Of dates, times or timestamps that are not null. These are in UTC, with nine decimals whatever their unit."""
    unit = getattr(values.type, "unit", "D")
    values = values.cast(pa.timestamp(unit)) if pa.types.is_timestamp(values.type) else values
    ticks, per_day = _ticks(values) if has_date(values.type) else (np.zeros(0, np.int64), 1)
    if len(ticks) and not _YEAR_0 <= ticks.min() // per_day <= ticks.max() // per_day < _YEAR_10000:
        moments = (ticks // per_day if unit == "D" else ticks).astype(f"datetime64[{unit}]")
        texts = pc.replace_substring(pa.array(np.datetime_as_string(moments), pa.string()), "T", " ")
        texts = pc.replace_substring_regex(texts, r"^-(\d\d\d)-", r"-0\1-")
    else:
        texts = values.cast(pa.string())
    return pc.binary_join_element_wise(texts, _ZEROS[unit], "") if _ZEROS.get(unit) else texts


def julian_zone(metadata: Mapping[bytes, bytes]) -> str | None:
    """The writer's time zone, if a Parquet or Avro file says that it has the old calendar."""
    version = metadata.get(b"org.apache.spark.version", b"9")
    is_old = version[:2] in (b"1.", b"2.") or metadata.get(b"writer.date.proleptic") == b"false"
    if is_old or {b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96"} & metadata.keys():
        return metadata.get(b"org.apache.spark.timeZone", b"UTC").decode(errors="replace")
    return None


def from_julian(name: str, column: pa.Array, zone: str) -> pa.Array:
    """Each date keeps its day, month and year, as in Spark."""

    def rebase(values: pa.Array) -> pa.Array:
        ticks, per_day = _ticks(values)
        days = ticks // per_day
        if per_day > 1 and zone not in ("UTC", "Etc/UTC", "GMT", "Z") and days.min(initial=0) < _YEAR_1900:
            raise Unreadable(
                f"Column {name!r} has a time before 1900 in the old calendar of the zone {zone}, which only Java can"
                " convert. Leave it out with --columns, or write it again in Spark's rebase mode CORRECTED."
            )
        if days.min(initial=0) >= _REFORM:
            return values
        ticks += np.where(days < _REFORM, _same_label(days) - days, 0) * per_day
        stored = pa.array(ticks, pa.int32() if per_day == 1 else pa.int64(), np.asarray(values.is_null()))
        return stored.view(values.type)

    return nested.each_leaf(column, has_date, rebase)


def _same_label(days: np.ndarray) -> np.ndarray:
    """Years are counted from March of 4801 BC here, so that a leap day comes last."""
    since = days + 2_472_670
    years = (4 * since + 3) // 1461
    in_year = since - 1461 * years // 4
    month = (5 * in_year + 2) // 153
    first = ((years - 4800 - 1970) * 12 + month + 2).astype("datetime64[M]").astype("datetime64[D]")
    return first.astype(np.int64) + in_year - (153 * month + 2) // 5
