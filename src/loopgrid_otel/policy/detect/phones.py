"""Phone numbers: international, North American, national with a prefix, or labelled as one."""

import functools
import re

from loopgrid_otel.policy.detect.context import (
    CALLING_WORDS,
    FREE_TEXT_KEYS,
    OWNERS,
    PHONE_WORDS,
    Context,
    Topic,
    context_of,
    is_part_of_something_else,
    label_gate,
)
from loopgrid_otel.policy.detect.detector import Detector
from loopgrid_otel.policy.detect.numbers import NUMBER_START, digits_of, is_in_a_row_of_numbers

_SEVEN_DIGITS = r"[0-9](?:[-. ()/]{0,3}[0-9]){6}"
_LINE_NAMES = r"(?i:office|mobile|cell|fax|home|work|phone|tel)"
_CHAT_LINK = r"\bwa\.me/[1-9][0-9]{7}"

_INTERNATIONAL_GATE = rf"(?:^|[^A-Za-z0-9+])\+[ (]?{_SEVEN_DIGITS}"
_NORTH_AMERICAN_GATE = r"(?:[0-9]{3}[-. /]{1,3}[0-9]{3}[-. ]{1,3}|\)[-. ]?[0-9]{3}[-. ]?)[0-9]{4}"
_LOCAL_GATE = "|".join(
    [
        r"\([0-9]{2,5}\)[-. ]?[0-9]{2}",
        r"(?:^|[^A-Za-z0-9.:-]|(?:^|[^0-9])[.:-])0[0-9]{1,4}[-. /](?:[-. ]?[0-9]){6}",
        label_gate(f"{PHONE_WORDS} {CALLING_WORDS} texted answering") + _SEVEN_DIGITS,
        rf"(?i:{'|'.join(word for word in PHONE_WORDS.split() if not word.isascii())})[0-9]",
        rf'(?i:(?:{FREE_TEXT_KEYS})s?(?:[^a-z":]|"[^:])'
        rf"|(?:{'|'.join(OWNERS.split())})[^a-z]*number)[^\x1e]*{_SEVEN_DIGITS}",
        rf"{_SEVEN_DIGITS}[- (]{{1,2}}{_LINE_NAMES}",
    ]
)

_END = r"(?![0-9]|[-.:][0-9]|(?!(?:x|ext)\.? ?[0-9])[A-Za-z])"
_INTERNATIONAL = re.compile(
    r"\+(?<![A-Za-z0-9+]\+)[ (]?([1-9][0-9]{0,14}+(?:[-. ()/]{1,3}[0-9]{1,12}+){0,7})"
)
_NORTH_AMERICAN = re.compile(
    NUMBER_START + r"(?:(?:00)?1[-. ]?)?"
    r"(?:\([1-9][0-9]{2}\)[-. ]?[0-9]{3}[-. ]?|[1-9][0-9]{2}([-.]| - )[0-9]{3}\1"
    r"|[2-9][0-9]{2}(?: [0-9]{3}[- ]|/[0-9]{3}-))[0-9]{4}" + _END
)
_DIGIT_GROUPS = re.compile(
    r"(?=[(+0-9][-. ()/0-9]{6})" + NUMBER_START + r"(?<![0-9]:)\+?(?:\([0-9]{1,5}\)[-. ]?)?"
    r"[0-9]{1,15}+(?:(?:[-. /]| [-/] )[0-9]{1,10}+){0,5}" + _END
)
# A trunk or exit prefix, or an area code in brackets, and then groups as people write them.
_NATIONAL = re.compile(
    r"\((?!19\d\d|20\d\d)\d{2,5}\)[-. ]?\d{2,5}(?:[-. ]?\d{2,5}){1,3}"
    r"|0[1-9]\d{0,3}(?:[-/ ]\d{6,8}|[-/ ]\d{3,4}[- ]\d{3,4}|(?: \d{2,3}){3,4})"
    r"|0[1-9](?:[-.]\d\d){4}"
    r"|00[1-9]\d{0,2}(?: \d{1,8}){2,5}"
)
_NOT_A_PHONE = re.compile(
    r"""
      (?:19|20)\d\d([-./])[01]?\d\1[0-3]?\d(?!\d).*     # Dates.
    | [0-3]?\d([-./])[0-3]?\d\2(?:19|20)\d\d(?!\d).*
    | (?:19|20)\d\d(?:[01]\d[0-3]\d(?:[- ]?\d{4,6})?|(?:[-/ ]|\ -\ )(?:19|20)\d\d)
    | \+?(?!1\.[2-9]\d{9}$)(?:\d{1,3}\ )*\d+\.(?:\d\d|\d{5,})   # Amounts and coordinates.
    | \d{1,3}(?:\.\d{1,3}){3}                           # Addresses and versions.
    | \d{3}-\d\d-\d{4}
    """,
    re.VERBOSE,
)
_UNIX_TIME = re.compile(r"1[4-9]\d{8}(?:\d{3})?")
_PLAIN_DIALLABLE = re.compile(r"1?[2-9]\d{9}|0[1-9]\d{8,9}")
_LABEL_AFTER = re.compile(rf"[- (]{{1,2}}{_LINE_NAMES}\b(?! [a-z]|:)")
_DIGIT_RUN = re.compile(r"[0-9]+")


def _is_international(match: re.Match[str]) -> bool:
    if _NOT_A_PHONE.fullmatch(match[1]):
        return False
    groups = _DIGIT_RUN.findall(match[1].replace("(0)", " "))
    if len(groups) == 1 and match[0].startswith("+ "):  # A sum.
        return False
    first = groups[0]
    codes = [first] if len(first) <= 3 else [first[:1], first[:2], first[:3]]
    lengths = {len(code) + length for code in codes for length in _national_lengths(int(code))}
    count = 0
    for group in groups:  # The last groups may belong to whatever follows the number.
        count += len(group)
        if count >= 9 and count in lengths:
            context = context_of(match)
            if len(groups) == 1 and context.labels(Topic.BUSINESS):
                return False
            return context.labels(Topic.PHONE, Topic.CALLING) or not is_part_of_something_else(
                match
            )
    return False


@functools.cache
def _national_lengths(country_code: int) -> tuple[int, ...]:
    import phonenumbers  # Slow to import, and most processes never meet a "+".

    region = phonenumbers.region_code_for_country_code(country_code)
    metadata = phonenumbers.PhoneMetadata.metadata_for_region_or_calling_code(country_code, region)
    return (
        tuple(metadata.general_desc.possible_length) if metadata and metadata.general_desc else ()
    )


def _stands_as_a_phone(match: re.Match[str], context: Context) -> bool:
    """For a match that is laid out like a phone number."""
    return context.labels(Topic.PHONE, Topic.CALLING) or not (
        context.labels(Topic.BUSINESS, Topic.VERSION, Topic.ID, Topic.ACCOUNT)
        or is_part_of_something_else(match)
        or is_in_a_row_of_numbers(match)
    )


def _is_north_american(match: re.Match[str]) -> bool:
    return _stands_as_a_phone(match, context_of(match))


def _is_local(match: re.Match[str]) -> bool:
    """Digits with no layout count only beside a word about phones."""
    written = match[0]
    count = len(digits_of(written))
    if not 7 <= count <= 15 or _NOT_A_PHONE.fullmatch(written):
        return False
    context = context_of(match)
    if context.labels(Topic.PHONE):
        return True
    least, most = (8, 12) if written[0] == "(" else (11, 15) if written[:2] == "00" else (10, 12)
    if least <= count <= most and _NATIONAL.fullmatch(written):
        return not context.labels(Topic.PLAIN) and _stands_as_a_phone(match, context)
    if _LABEL_AFTER.match(match.string, match.end()):
        return not context.labels(Topic.PLAIN, Topic.ID, Topic.ACCOUNT, Topic.BUSINESS)
    if count > 12 or is_part_of_something_else(match) or _UNIX_TIME.fullmatch(written):
        return False
    if context.topic is Topic.CALLING and not (context.adjacent or context.pointed):
        return False
    if written.isdigit() and not (context.adjacent and context.pointed):
        return context.topic in (Topic.PHONE, Topic.CALLING) and bool(
            _PLAIN_DIALLABLE.fullmatch(written)
        )
    return context.topic is Topic.CALLING or (context.topic is Topic.PHONE and context.pointed)


PHONE = (
    Detector(_INTERNATIONAL_GATE, _INTERNATIONAL, _is_international),
    Detector(_NORTH_AMERICAN_GATE, _NORTH_AMERICAN, _is_north_american),
    Detector(_LOCAL_GATE, _DIGIT_GROUPS, _is_local),
    Detector(_CHAT_LINK),
)
