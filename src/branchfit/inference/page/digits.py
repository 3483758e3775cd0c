"""How numbers are written for a reader."""

from math import floor, log10

LOGIT_DECIMALS = 2
SIGNIFICANT_DIGITS = 3
"""Of the largest contribution to a regression's value, whose unit may be millions or millionths."""


def value_text(value: float) -> str:
    """Six digits, or more if the whole part needs them: dates and prices differ in their last ones."""
    return f"{value:.6g}" if abs(value) < 1e4 else f"{value:.2f}".removesuffix(".00")


def decimals_for(size: float) -> int:
    """The decimal places that give a number of this size its significant digits."""
    if size == 0:
        return 0
    return max(0, SIGNIFICANT_DIGITS - 1 - floor(log10(abs(size))))


def signed(amount: float, decimals: int) -> str:
    return f"{amount:+z.{decimals}f}"
