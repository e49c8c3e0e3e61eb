"""Social security numbers and payment cards.

A distinctive layout counts unless its label says otherwise; a vague one needs a label.
"""

import re
from collections.abc import Iterator

from loopgrid_otel.policy.detect.context import (
    CARD_WORDS,
    SSN_WORDS,
    Topic,
    context_of,
    is_part_of_something_else,
    label_gate,
    preceding,
)
from loopgrid_otel.policy.detect.detector import Detector

NUMBER_START = r"(?<![A-Za-z0-9])(?<![0-9][-.])"
"""Not inside a word, a decimal fraction or a longer hyphenated number."""
NUMBER_END = r"(?![A-Za-z0-9]|(?!\.0\b)[-.][0-9])"
"""The same at the end, where ".0" is only a whole number that went through a float."""

_NEIGHBOUR_BEFORE = re.compile(r"[0-9] ")
_NEIGHBOUR_AFTER = re.compile(r" [0-9]")
_PUNCTUATION = b"+-. ()/"

_SSN_AFTER = r"(?i:(?: is (?:my|your|his|her|their|the) | ?\()(?:ssn|social.?security))"
_SSN_GATE = (
    r"[0-9]{3}(?:[-. ]| - )[0-9]{2}(?:[-. ]| - )[0-9]{4}"
    rf"|(?:{label_gate(f'{SSN_WORDS} tax national soc')}|(?i:ssn))[0-9]{{9}}(?:[^0-9]|$)"
    rf"|[0-9]{{9}}{_SSN_AFTER}"
)
_SSN = re.compile(
    rf"(?:{NUMBER_START}|(?<=(?i:ssn)))"
    rf"(?!000|666)[0-9]{{3}}( - |[-. ]?)(?!00)[0-9]{{2}}\1(?!0000)[0-9]{{4}}{NUMBER_END}"
)
_SSN_LABEL_AFTER = re.compile(_SSN_AFTER)
# From a distance, "social" or "tin" alone say too little.
_SSN_BY_NAME = re.compile(r"ssn|social.?security", re.IGNORECASE)

_CARD_GATE = (
    r"(?:^|[^A-Za-z0-9.-]|(?:^|[^0-9])[-.]|%B)"
    r"(?:[2-8][0-9]{12}|1800[0-9]{11}|[0-9]{4}[-. ]{1,3}[0-9]{4,6}[-. ]{1,3}[0-9]{4})"
    rf"|{label_gate(CARD_WORDS)}B?[0-9]{{12}}"
)
_CARD = re.compile(
    rf"(?:{NUMBER_START}|(?<=%B))"  # A magnetic stripe starts with "%B".
    r"(?<![0-9a-fA-F]{4}-)"  # The last group of a UUID is twelve characters.
    r"(?:[0-9]{12,19}"
    r"|[0-9]{4}([-. ]|  | - )(?:[0-9]{6}\1[0-9]{4,5}"
    r"|[0-9]{4}(?:\1[0-9]{4}){1,3}(?:\1[0-9]{1,3})?))" + NUMBER_END
)
_ISSUED = re.compile(
    r"""
      4\d{12}(?:\d{3}){0,2}                                       # Visa
    | (?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}  # Mastercard, Mir
    | 3[47]\d{13}                                                 # American Express
    | 3(?:0[0-59]|[689]\d)\d{11}(?:\d\d)?                         # Diners Club
    | 35\d{14}(?:\d{3})? | (?:1800|2131)\d{11}                    # JCB
    | (?:6[0245]|8[12])\d{14}(?:\d{3})?                           # Discover, UnionPay, RuPay
    | (?:50[1-9]\d|5[6-8]\d\d|63\d\d|67\d\d)\d{12}                # Maestro
    """,
    re.VERBOSE,
)
_IBAN_HEAD = re.compile(r"\b[A-Z]{2}[0-9]{2}(?: [A-Z0-9]{4})* $")
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")


def digits_of(text: str) -> str:
    """A number as it is written, less its punctuation."""
    return text.encode().translate(None, _PUNCTUATION).decode()


def is_in_a_row_of_numbers(match: re.Match[str]) -> bool:
    """Whether spaces alone shape the match, and more numbers stand beside it."""
    text, (start, end) = match.string, match.span()
    return match[0].replace(" ", "").isdigit() and bool(
        _NEIGHBOUR_AFTER.match(text, end)
        or (start >= 2 and _NEIGHBOUR_BEFORE.match(text, start - 2))
    )


def _is_ssn(match: re.Match[str]) -> bool:
    """A US social security number, or a taxpayer number of the same form."""
    if _SSN_LABEL_AFTER.match(match.string, match.end()):
        return True
    context = context_of(match)
    if context.labels(Topic.SSN) or (
        context.topic is Topic.SSN and _SSN_BY_NAME.search(preceding(match.string, match.start()))
    ):
        return True
    return bool(match[1]) and not (
        context.labels(Topic.BUSINESS, Topic.VERSION, Topic.PHONE)
        or is_part_of_something_else(match)
        or is_in_a_row_of_numbers(match)
    )


def _holds_card(match: re.Match[str]) -> bool:
    """A number that passes the Luhn check and has an issuer's prefix or a card's label."""
    return any(_is_card(match, digits) for digits in _readings(match) if _passes_luhn(digits))


def _readings(match: re.Match[str]) -> Iterator[str]:
    if not match[1]:
        yield match[0]
        return
    digits = digits_of(match[0])
    if len(digits) <= 19:
        yield digits
    # A year or a security code may stand next to the card.
    if 16 < len(digits) <= 20:
        yield digits[:16]
    if len(digits) == 20:
        yield digits[4:]


def _passes_luhn(digits: str) -> bool:
    raw = digits.encode()
    total = sum(raw[-1::-2]) + sum(raw[-2::-2].translate(_DOUBLED)) - ord("0") * len(raw)
    return total > 0 and total % 10 == 0


def _is_card(match: re.Match[str], digits: str) -> bool:
    context = context_of(match)
    if context.labels(Topic.CARD):
        return True
    if context.labels(Topic.BUSINESS) or is_part_of_something_else(match):
        return False
    if match[1]:
        if _IBAN_HEAD.search(preceding(match.string, match.start())):
            return False
    elif context.labels(Topic.ID, Topic.PLAIN):
        return False
    # No card starts like a Unix time, which a sentence about a card may well hold.
    return bool(_ISSUED.fullmatch(digits)) or (context.topic is Topic.CARD and digits[0] != "1")


SSN = (Detector(_SSN_GATE, _SSN, _is_ssn),)
CARD = (Detector(_CARD_GATE, _CARD, _holds_card),)
