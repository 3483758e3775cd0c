"""Every colour of the explanations and plots. Blue and orange stay apart in all common kinds of colour blindness."""

Rgb = tuple[int, int, int]

STEPS = 20
"""An opacity runs from 0 to STEPS, and a strength or a direction from -STEPS to STEPS."""

# Light enough for black text.
_RAISES, _NEUTRAL, _LOWERS = (66, 153, 235), (190, 190, 190), (242, 142, 20)
WEIGHT: Rgb = (204, 121, 167)

LINES = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
"""From Okabe and Ito's palette."""
FAINT = "#c4c4c4"


def hue(direction: int) -> Rgb:
    return _blend(_NEUTRAL, _RAISES if direction > 0 else _LOWERS, abs(direction) / STEPS)


def on_white(colour: Rgb, opacity: int) -> Rgb:
    return _blend((255, 255, 255), colour, opacity / STEPS)


def _blend(first: Rgb, second: Rgb, share: float) -> Rgb:
    red, green, blue = (round(one + (other - one) * share) for one, other in zip(first, second, strict=True))
    return red, green, blue
