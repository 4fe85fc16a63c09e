"""Tables as Markdown, which also reads well in a terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any


def format_markdown(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format rows as aligned columns, with numbers to three decimals."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    lines = [columns, *([_format_cell(row.get(name)) for name in columns] for row in rows)]
    widths = [max(3, *map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(
        "| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |\n" for line in lines
    )


def format_interval(value: float, low: float, high: float) -> str:
    """Format an estimate as `0.812 (0.770 to 0.851)`."""
    return "" if math.isnan(value) else f"{value:.3f} ({low:.3f} to {high:.3f})"


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.3f}"
    text = "" if value is None else str(value)
    return text.replace("|", "\\|").replace("<", "\\<").replace("\n", " ")
