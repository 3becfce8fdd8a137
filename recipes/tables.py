"""Result tables as Markdown that also reads well in a terminal."""

from collections.abc import Sequence

from recipes.runs import Row

KEY = "A cell is: best seed (worst to best) / the paper's figure."


def markdown(header: Sequence[str], body: Sequence[Sequence[str]]) -> str:
    """A table with its columns lined up."""
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = []
    for row in [header, ["-" * width for width in widths], *body]:
        padded = [text.ljust(width) for text, width in zip(row, widths, strict=True)]
        lines.append(f"| {' | '.join(padded)} |")
    return "\n".join(lines)


def cell(rows: Sequence[Row], paper: float | None) -> str:
    """The IIA of `rows` over their seeds, beside the paper's. A seed's best row stands for it."""
    seeds = {row["seed"] for row in rows}
    scores = [max(row["iia"] for row in rows if row["seed"] == seed) for seed in seeds]
    if not scores:
        return ""
    spread = f" ({min(scores):.2f} to {max(scores):.2f})" if len(scores) > 1 else ""
    return f"{max(scores):.2f}{spread}" + ("" if paper is None else f" / {paper:.2f}")
