"""Amounts of memory, as people type and read them."""

import numbers
import re

from headrace.errors import UsageError

_AMOUNT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?", re.IGNORECASE)


def parse_bytes(amount: int | float | str) -> int:
    """Reads a number of bytes, or text such as "6GiB", "6 GB" or "6g". GB is 10^9 bytes; GiB and a bare G are 2^30."""
    count = 0.0
    if isinstance(amount, str) and (match := _AMOUNT.fullmatch(amount.strip())):
        number, prefix, binary, byte = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        count = float(number) * (1000 if byte and not binary else 1024) ** power
    elif isinstance(amount, numbers.Real) and not isinstance(amount, bool):
        count = int(amount) if isinstance(amount, numbers.Integral) else float(amount)
    if not 1 <= count < 2**63:
        raise UsageError(f'{amount!r} is not an amount of memory. Give a number of bytes, or text such as "6GiB".')
    return int(count)


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.2f} {unit}"
    return f"{count} B"
