"""Lets a column's heading label its cells, as a key labels its value."""

import re
from collections.abc import Sequence

from loopgrid_otel.policy.detect.context import Topic, topic_of

_HEADING = re.compile(r"(?:[^0-9@=]|[0-9](?![0-9])){0,48}")
# A comma with a space after it belongs to a sentence, or to a quoted cell.
_DELIMITER = re.compile(r"[\t|]|[,;](?! )")
# A table starts a leaf, a paragraph or a fenced block, and runs to the end of it.
_BLOCK_BREAK = re.compile(r"(\x1e|\n\r?\n|```\w{0,16}\r?\n)")
_NUMBER = re.compile(r' *+"?[+(]?[0-9][-. ()/0-9]{6,24}+"?\s*+')
_PERSONAL = (Topic.SSN, Topic.CARD, Topic.PHONE, Topic.CALLING)


def labels_in(first_row: Sequence[object]) -> dict[int, str]:
    """The headings that have a topic, by column. There are none if the row holds data."""
    cells = [cell for cell in first_row if type(cell) is str and _HEADING.fullmatch(cell)]
    if len(cells) < max(2, len(first_row)):
        return {}
    return {
        n: f"{cell.strip()}: " for n, cell in enumerate(cells) if topic_of(cell) is not Topic.NONE
    }


def labels_itself(row: Sequence[object]) -> bool:
    """As `Phone | 555 0132` does, whatever the column is called."""
    cell = row[0] if row[0] != "" else row[1]  # A Markdown row starts with an empty cell.
    return type(cell) is str and bool(_HEADING.fullmatch(cell)) and topic_of(cell) in _PERSONAL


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
                if _NUMBER.fullmatch(cells[column]) and not labels_itself(cells):
                    cells[column] = f" {label}{cells[column]}"
        lines.append(mark[0].join(cells))
    return "\n".join(lines)
