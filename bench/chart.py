"""Draws step times as bars, a panel for each workload."""

from html import escape

LABELS, LONGEST, ROW = 190, 380, 22
COLOURS = {"PyTorch": "#8a94a0", "Headrace": "#1f77b4"}
OTHER_COLOUR = "#d5d9de"


def panel(title: str, seconds: dict[str, float], top: int) -> str:
    parts = [f'<text x="10" y="{top + 15}" font-weight="bold">{escape(title)}</text>']
    for row, (name, value) in enumerate(seconds.items(), start=1):
        y, width = top + row * ROW, round(LONGEST * value / max(seconds.values()), 1)
        colour = COLOURS.get(name.split(",")[0], OTHER_COLOUR)
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{width}" height="17" fill="{colour}"/>',
            f'<text x="{LABELS + width + 6:.1f}" y="{y + 13}">{value * 1000:.3g} ms</text>',
        ]
    return "\n".join(parts)


def draw(times: dict[str, dict[str, float]]) -> str:
    """An SVG picture. Each panel has a scale of its own."""
    panels, top = [], 6
    for title, seconds in times.items():
        panels.append(panel(title, seconds, top))
        top += (len(seconds) + 1) * ROW + 10
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{LABELS + LONGEST + 80}" '
            f'height="{top}" font-family="sans-serif" font-size="13" fill="#222">',
            '<rect width="100%" height="100%" fill="white"/>',
            *panels,
            "</svg>\n",
        ]
    )
