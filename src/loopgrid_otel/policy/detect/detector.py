"""What every detector consists of."""

import re
from collections.abc import Callable
from typing import NamedTuple


class Detector(NamedTuple):
    """One way in which a kind of value is written, as tests of rising cost."""

    gate: str
    """RE2 pattern. It must match wherever the others would find something."""
    candidates: re.Pattern[str] | None = None
    """Python's patterns can look behind, but are slow. None leaves it to `confirms_text`."""
    confirms: Callable[[re.Match[str]], bool] = bool
    confirms_text: Callable[[str], bool] = bool
