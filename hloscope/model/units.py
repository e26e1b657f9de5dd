"""Sizes and counts as people read and type them."""

import re

from hloscope.model.errors import HloscopeError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_TOO_MANY_BYTES = 1 << 70
"""No machine has this much, so such a size is a typing mistake."""

_SIZE = re.compile(
    r"((?:\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?(?:e[+-]?\d{1,2})?|\.\d+)\s*(?:([kmgtp])(ib|i|b)?|b|bytes?)?",
    re.I | re.A,
)


def format_bytes(size_bytes: float) -> str:
    """Writes a size in binary units. MiB are kept up to 10 GiB, so that neighbouring figures compare at a glance."""
    magnitude = abs(size_bytes)
    if magnitude < KIB:
        return f"{size_bytes:.0f} B"
    for limit, unit, name in ((MIB, KIB, "KiB"), (10 * GIB, MIB, "MiB"), (GIB << 10, GIB, "GiB")):
        if magnitude < limit:
            digits = 1 if magnitude < 10 * unit or unit == GIB else 0
            return f"{size_bytes / unit:,.{digits}f} {name}"
    return f"{size_bytes / (GIB << 10):,.1f} TiB"


def parse_size(size: str | float) -> int:
    """Reads a typed size as bytes. GiB and a bare G are binary, as XLA and nvidia-smi mean them; GB is decimal."""
    found = _SIZE.fullmatch(str(size).strip())
    number, prefix, suffix = found.groups("") if found else ("0", "", "")
    unit: int = (1000 if suffix.lower() == "b" else 1024) ** " kmgtp".index(prefix.lower())
    if not 1 <= (size_bytes := float(number.replace(",", "")) * unit) < _TOO_MANY_BYTES:
        raise HloscopeError(f"{size!r} is not a size. Write it like 16GiB, '16 GB', 16g, 512MiB or 1.5e9.")
    return round(size_bytes)


def read_as(size_bytes: int) -> str:
    """Repeats how a typed size was understood."""
    return f"{format_bytes(size_bytes)} ({size_bytes:,} bytes)"


def format_change(delta_bytes: int) -> str:
    sign = "+" if delta_bytes > 0 else ""
    return sign + format_bytes(delta_bytes)


def format_range(low_bytes: int, high_bytes: int) -> str:
    low, high = format_bytes(low_bytes), format_bytes(high_bytes)
    return low if low == high else f"{low} to {high}"


def counted(count: int, noun: str) -> str:
    """`counted(2, "value")` is "2 values"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s")
