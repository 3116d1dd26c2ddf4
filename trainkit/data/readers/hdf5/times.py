"""netCDF's times and durations, such as `hours since 2020-01-01`. Each file may count in its own way."""

import datetime
import functools
import math
import re
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import h5py
import numpy as np

from trainkit.data.readers.hdf5 import netcdf
from trainkit.data.readers.hdf5.attributes import Attributes, text_of
from trainkit.data.sampling.series import is_same_step
from trainkit.data.stores.columns import NO_INTEGER, Column, Period

_DAY = 86400
_SECONDS = {
    **dict.fromkeys(("day", "days", "d"), Fraction(_DAY)),
    **dict.fromkeys(("hour", "hours", "hr", "hrs", "h"), Fraction(3600)),
    **dict.fromkeys(("minute", "minutes", "min", "mins"), Fraction(60)),
    **dict.fromkeys(("second", "seconds", "sec", "secs", "s"), Fraction(1)),
    **dict.fromkeys(("millisecond", "milliseconds", "msec", "ms"), Fraction(1, 10**3)),
    **dict.fromkeys(("microsecond", "microseconds", "us"), Fraction(1, 10**6)),
    **dict.fromkeys(("nanosecond", "nanoseconds", "ns"), Fraction(1, 10**9)),
}
_REAL = "standard"
_SAME_CALENDARS = {"365_day": "noleap", "366_day": "all_leap"} | dict.fromkeys(
    ("gregorian", "proleptic_gregorian", "julian"), _REAL
)
_UNIX_EPOCH = 2440588 * _DAY  # its Julian day


def units_of(attributes: Attributes) -> str:
    """A variable's units, with the calendar of a time in brackets."""
    units, calendar = text_of(attributes, "units"), text_of(attributes, "calendar").lower()
    return f"{units} [{calendar}]" if calendar and " since " in units else units


@dataclass(frozen=True)
class Clock:
    unit: Fraction  # in seconds
    origin: Fraction = Fraction(0)  # in seconds from the start of the calendar
    calendar: str = ""  # a duration has none

    def converted(self, column: Column, to: "Clock") -> Column:
        """The column, counting as another clock of its calendar does. Integers stay so wherever all would be whole."""
        ratio, shift = self.unit / to.unit, (self.origin - to.origin) / to.unit
        divisor = math.lcm(ratio.denominator, shift.denominator)
        factor, addend = int(ratio * divisor), int(shift * divisor)
        stays_whole = column.dtype.kind in "iu" and divisor == 1 and abs(addend) < 2**62

        def convert(raw: np.ndarray) -> np.ndarray:
            absent = column.absent(raw) if column.absent else False
            if stays_whole:
                return np.where(absent, NO_INTEGER, raw.astype(np.int64) * factor + addend)
            return np.where(absent, np.nan, (raw.astype(np.float64) * float(factor) + float(addend)) / float(divisor))

        return replace(column.mapped(convert), absent=_is_no_time if stays_whole else None)

    def dates(self, values: np.ndarray, absent: np.ndarray) -> Any:
        """Times as an Arrow array: of timestamps, or of text for a calendar that is not the real one."""
        import cftime
        import pyarrow as pa

        name, tick = ("ns", Fraction(1, 10**9)) if self.unit < _SECONDS["us"] else ("us", _SECONDS["us"])
        values, ticks = np.where(absent, 0, values), int(self.unit / tick)
        counts = np.rint(values.astype(np.float64) * ticks) if values.dtype.kind == "f" else values.astype(int) * ticks
        if self.calendar == _REAL:
            since_1970 = counts.astype(np.int64) + int((self.origin - _UNIX_EPOCH) / tick)
            return pa.array(since_1970, pa.timestamp(name), mask=absent)
        start = cftime.datetime.fromordinal(self.origin // _DAY, self.calendar).replace(hour=0)
        spans = (datetime.timedelta(seconds=float(self.origin % _DAY + int(each) * tick)) for each in counts)
        return pa.array([str(start + span) for span in spans], mask=absent)


@functools.lru_cache(4096)
def clock_of(units: str) -> Clock | None:
    """The clock for a result of `units_of`, or None if those are no units of time."""
    found = re.fullmatch(r"(\w+)(?:\s+since\s+(.+?)(?: \[(.*)\])?)?", units)
    unit = found and _SECONDS.get(found[1].lower() if found[2] else found[1])
    if not found or not unit:
        return None
    if not found[2]:
        return Clock(unit)
    import cftime

    calendar, decimals = found[3] or _REAL, re.search(r"(?<=:\d\d)\.\d+", found[2])
    try:
        date = cftime.num2date(
            0, f"seconds since {found[2].replace(decimals[0], '') if decimals else found[2]}", calendar
        )
    except (ValueError, TypeError):
        return None
    seconds = date.toordinal() * _DAY + date.hour * 3600 + date.minute * 60 + date.second
    return Clock(unit, seconds + Fraction(decimals[0] if decimals else 0), _SAME_CALENDARS.get(calendar, calendar))


def with_missing_times(column: Column) -> Column:
    """xarray writes a missing time as the lowest integer, and declares no fill value for it."""
    if column.dtype.kind != "i" or column.dtype.itemsize != 8:
        return column
    declared = column.absent or _is_no_time
    return replace(column, absent=lambda raw: declared(raw) | _is_no_time(raw))


def _is_no_time(raw: np.ndarray) -> np.ndarray:
    return raw == NO_INTEGER


def period_of(node: h5py.Dataset) -> Period | None:
    """The times that a variable's rows cover, if its first dimension is one of time."""
    times = next(iter(netcdf.dimensions(node)), None)
    clock = clock_of(units_of(times.attrs)) if times is not None else None
    if times is None or not clock or not clock.calendar or times.ndim != 1 or not len(times):
        return None
    seconds = times[()].astype(np.float64) * float(clock.unit)
    steps = np.diff(seconds)
    moves = np.sort(steps[np.abs(steps) > 0])  # several series may share each time
    usual = float(moves[(len(moves) - 1) // 2]) if len(moves) else 0
    breaks = np.flatnonzero((steps != 0) & ~is_same_step(steps, usual or 1)) + 1
    first, last = (float(clock.origin) + float(seconds[end]) for end in (0, -1))
    return Period(first, last, abs(usual), breaks.tolist())
