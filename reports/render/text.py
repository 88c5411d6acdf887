"""Numbers as people read them, and users' text made safe for a terminal."""

import math
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

BLANK = "–"
NOT_RUN = "not run"


def printable(text: str) -> str:
    """Control characters spelled out, so that a message cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def plain_console(stderr: bool = False) -> "Console":
    """With no markup: `bgln-s[samples=64]` is a name, not a style. A notebook gets plain lines."""
    from rich.console import Console

    console = Console(
        stderr=stderr,
        force_terminal=(sys.stderr if stderr else sys.stdout).isatty(),
        force_jupyter=False,
        markup=False,
        highlight=False,
        emoji=False,
    )
    if not console.is_terminal:
        console.width = 200
    return console


def significant(value: float, digits: int = 3) -> str:
    if math.isnan(value):
        return BLANK
    if math.isinf(value):
        return "∞"
    if value and not 1e-4 <= abs(value) < 1e6:
        return f"{value:.{digits - 1}e}"
    rounded = float(f"{value:.{digits}g}")
    places = digits - 1 - math.floor(math.log10(abs(rounded))) if rounded else 0
    return f"{rounded:.{max(places, 0)}f}"


def factor(value: float) -> str:
    """Near 1, the digits that matter come late."""
    return f"{value:.3f}" if 0.1 <= value < 2 else significant(value)


def correlation(value: float, places: int = 4) -> str:
    return BLANK if math.isnan(value) else f"{value:.{places}f}"


def percent(value: float) -> str:
    return BLANK if math.isnan(value) else f"{value:.1f}%"


def nbytes(value: float) -> str:
    return _scaled(value, ("B", "kB", "MB", "GB", "TB"))


def flops(value: float) -> str:
    return _scaled(value, ("", "k", "M", "G", "T"))


def seconds(value: float) -> str:
    if math.isnan(value):
        return BLANK
    return f"{significant(1e3 * value, 2)} ms" if value < 0.995 else f"{significant(value, 2)} s"


def plural(noun: str, count: float) -> str:
    return noun if count == 1 else f"{noun}s"


def _scaled(value: float, units: tuple[str, ...]) -> str:
    if math.isnan(value):
        return BLANK
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / 1000, power + 1
    return f"{significant(value) if power else round(value)} {units[power]}".strip()
