#!/usr/bin/env python3
"""Draws the README's chart, docs/decode.svg, from the decode table of docs/performance.md."""

from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
WIDTH, LEFT, TOP, BAR, GAP, PIXELS_PER_US = 640, 150, 62, 11, 9, 3
SERIES = {"DeepEP 1.2.1": "#9aa0a6", "expertd, unfolded": "#1a73e8"}


def decode_rows() -> list[list[str]]:
    section = (DOCS / "performance.md").read_text().split("### Decode")[1].split("###")[0]
    lines = [line.strip("| ").split(" | ") for line in section.splitlines() if line[:2] == "| "]
    return lines[1:]


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}"{more}>{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:g}" y="{y:g}" width="{width:g}" height="{BAR}" fill="{colour}"/>'


def counted(number: str, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != '1')}"


def chart() -> str:
    rows = decode_rows()
    height = TOP + len(rows) * (2 * BAR + GAP) + GAP
    title = "A decode dispatch and combine, in µs. All ranks share one H100."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
        ' font-family="sans-serif" font-size="11" fill="#202124">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        text(12, 24, title, ' font-size="14" font-weight="bold"'),
    ]
    for i, (name, colour) in enumerate(SERIES.items()):
        parts += [bar(LEFT + 120 * i, 38, BAR, colour), text(LEFT + 120 * i + 16, 48, name)]
    for i, (ranks, tokens, *times) in enumerate(rows):
        y = TOP + i * (2 * BAR + GAP)
        label = f"{counted(ranks, 'rank')}, {counted(tokens, 'token')}"
        parts.append(text(LEFT - 8, y + BAR + 4, label, ' text-anchor="end"'))
        for j, (us, colour) in enumerate(zip(times, SERIES.values(), strict=False)):
            width = float(us) * PIXELS_PER_US
            parts.append(bar(LEFT, y + j * BAR, width, colour))
            parts.append(text(LEFT + width + 4, y + j * BAR + BAR - 1, us))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "decode.svg").write_text(chart())
