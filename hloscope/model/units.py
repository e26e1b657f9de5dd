"""Sizes and counts as people read them."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def format_bytes(size_bytes: float) -> str:
    """Binary units. MiB are kept up to 10 GiB, so that neighbouring figures compare at a glance."""
    magnitude = abs(size_bytes)
    if magnitude < KIB:
        return f"{size_bytes:.0f} B"
    for limit, unit, name in ((MIB, KIB, "KiB"), (10 * GIB, MIB, "MiB"), (GIB << 10, GIB, "GiB")):
        if magnitude < limit:
            digits = 1 if magnitude < 10 * unit or unit == GIB else 0
            return f"{size_bytes / unit:,.{digits}f} {name}"
    return f"{size_bytes / (GIB << 10):,.1f} TiB"


def format_range(low_bytes: int, high_bytes: int) -> str:
    low, high = format_bytes(low_bytes), format_bytes(high_bytes)
    return low if low == high else f"{low} to {high}"


def counted(count: int, noun: str) -> str:
    """`counted(2, "value")` is "2 values"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("ch", "s")) else "s")
