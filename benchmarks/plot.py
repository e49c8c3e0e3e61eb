"""Draws the ratios in docs/performance.md against their targets: `python -m benchmarks.plot`."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+) \| \**([\d.]+)x[^|]*\| (at most|at least) ([\d.]+)x", re.MULTILINE)

rows = ROW.findall((DOCS / "performance.md").read_text())[::-1]
margins = [
    float(target) / float(measured) if bound == "at most" else float(measured) / float(target)
    for _, measured, bound, target in rows
]
figure = Figure(figsize=(9, 1 + 0.28 * len(rows)), layout="constrained")
axes = figure.subplots()
colours = ["#1a7f4b" if margin >= 1 else "#c0392b" for margin in margins]
widths = [margin - 1 for margin in margins]
axes.barh([row[0].replace("`", "") for row in rows], widths, left=1, color=colours)
axes.axvline(1, color="black", linewidth=1)
axes.set_xscale("log")
axes.set_xlabel("Speed as a multiple of the target (1 is met, and the scale is logarithmic)")
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS / "images" / "performance.png", dpi=90)
