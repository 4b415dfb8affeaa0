"""Numbers and names as people read them."""

import math
from dataclasses import dataclass

_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
MINUS = "\N{MINUS SIGN}"


@dataclass(frozen=True)
class Unit:
    prefix: str = ""
    suffix: str = ""
    factor: float = 1.0
    decimals: int | None = None
    """How many to show in a value; None for three significant digits."""

    def __call__(self, value: float, decimals: int | None = None) -> str:
        size = abs(value) * self.factor
        decimals = self.decimals if decimals is None else decimals
        if decimals is None and self.prefix == "$" and 1 <= size < 1000:
            decimals = 2
        digits = _significant(size) if decimals is None else f"{size:,.{decimals}f}"
        sign = MINUS if value < 0 and digits.strip("0.") else ""
        return f"{sign}{self.prefix}{digits}{self.suffix}"

    def signed(self, value: float) -> str:
        text = self(value)
        return text if text.startswith(MINUS) else f"+{text}"


PLAIN = Unit()
COUNT = Unit(decimals=0)
USD = Unit(prefix="$")
SECONDS = Unit(suffix=" s")
PERCENT = Unit(suffix="%", factor=100, decimals=1)
WHOLE_PERCENT = Unit(suffix="%", factor=100, decimals=0)
POINTS = Unit(suffix=" pts", factor=100, decimals=1)
REWARD = Unit(decimals=3)


def scientific(value: float, digits: int = 3) -> str:
    """Such as 10⁻⁹, or 2.5 times that."""
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    power = "10" + str(int(exponent)).translate(_SUPERSCRIPTS)
    return power if float(mantissa) == 1 else f"{float(mantissa):g}\N{MULTIPLICATION SIGN}{power}"


def share(fraction: float) -> str:
    """A percentage that doesn't round a rare event to never, or a common one to always."""
    return "<0.1%" if 0 < fraction < 0.0005 else ">99.9%" if 0.9995 <= fraction < 1 else PERCENT(fraction)


def shorten(name: str, limit: int = 18) -> str:
    return name if len(name) <= limit else name[: limit - 1] + "…"


def _significant(size: float) -> str:
    if size == 0:
        return "0"
    if not 1e-6 <= size < 1e9:
        return scientific(size)
    return f"{size:,.{max(0, 2 - math.floor(math.log10(float(f'{size:.2e}'))))}f}"
