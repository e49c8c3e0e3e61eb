"""Lets a column's heading label its cells, as a key labels its value."""

import re
from collections.abc import Sequence

from loopgrid_otel.policy.detect.context import personal_word_in

_HEADING = re.compile(r"(?:[^0-9@=]|[0-9](?![0-9])){0,48}")
# A comma with a space after it belongs to a sentence, or to a quoted cell.
_DELIMITER = re.compile(r"[\t|]|[,;](?! )")
# A table starts a leaf, a paragraph or a fenced block, and runs to the end of it.
_BLOCK_BREAK = re.compile(r"(\x1e|\n\r?\n|```\w{0,16}\r?\n)")
_NUMBER = re.compile(r' *+"?[+(]?[0-9][-. ()/0-9]{6,24}+"?\s*+')


def labels_in(first_row: Sequence[object]) -> dict[int, str]:
    """By column, the headings that speak of personal data. There are none if the row holds data.

    No heading excuses its cells: the row may be a first pair of key and value, or a letter's.
    """
    cells = [cell for cell in first_row if type(cell) is str and _HEADING.fullmatch(cell)]
    if len(cells) < max(2, len(first_row)):
        return {}
    words = enumerate(map(personal_word_in, cells))
    return {column: f"{word.strip()}: " for column, word in words if word}


def with_labels(text: str) -> str:
    """The same text, with its heading before each number in a CSV, TSV or Markdown table."""
    if "\n" not in text:
        return text
    return "".join(_labelled(each) if "\n" in each else each for each in _BLOCK_BREAK.split(text))


def _labelled(block: str) -> str:
    first, _, rest = block.partition("\n")
    if not (mark := _DELIMITER.search(first)):
        return block
    split = re.compile(re.escape(mark[0]) + ("(?! )" if mark[0] in ",;" else "")).split
    if not (labels := labels_in(headings := split(first))):
        return block
    lines = [first]
    for cells in map(split, rest.split("\n")):
        if len(cells) == len(headings):
            for column, label in labels.items():
                if _NUMBER.fullmatch(cells[column]):
                    cells[column] = f" {label}{cells[column]}"
        lines.append(mark[0].join(cells))
    return "\n".join(lines)
