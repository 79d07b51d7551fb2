"""Draws the codec's lead from the tables of a page: python benchmarks/chart.py docs/performance.md > CHART.svg"""

import re
import sys
from pathlib import Path

_PANELS = {"Encode": "Encoding, over tfx-bsl", "Decode": "Decoding, over the faster peer"}
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT, _TOP = 420, 95, 270, 22, 40
_MET, _MISSED, _INK = "#2f74d0", "#d9822b", "#222"


def _ratios(page: str, heading: str) -> list[tuple[str, float, float]]:
    """Each workload, with its first ratio and that ratio's target."""
    table = page.partition(f"### {heading},")[2].partition("\n#")[0]
    found = re.findall(r"^\| (\w+) \|.*? ([\d.]+) \(≥ ([\d.]+)", table, re.MULTILINE)
    return [(name, float(ratio), float(target)) for name, ratio, target in found]


def _panel(title: str, ratios: list[tuple[str, float, float]], left: int) -> list[str]:
    unit, start = _BAR_WIDTH / max(max(each[1:]) for each in ratios), left + _LABEL_WIDTH
    marks = [f'<text x="{start}" y="24" font-weight="bold">{title}</text>']
    for index, (name, ratio, target) in enumerate(ratios):
        y, colour = _TOP + index * _ROW_HEIGHT, _MET if ratio >= target else _MISSED
        marks += [
            f'<text x="{start - 8}" y="{y + 12}" text-anchor="end">{name}</text>',
            f'<rect x="{start}" y="{y}" width="{ratio * unit:.0f}" height="15" fill="{colour}"/>',
            f'<rect x="{start + target * unit:.0f}" y="{y - 2}" width="2" height="19"/>',
            f'<text x="{start + max(ratio, target) * unit + 7:.0f}" y="{y + 12}">{ratio:.1f}</text>',
        ]
    return marks


def chart(page: str) -> str:
    panels = {title: _ratios(page, heading) for heading, title in _PANELS.items()}
    width, height = _PANEL_WIDTH * len(panels), _TOP + _ROW_HEIGHT * max(map(len, panels.values())) + 30
    marks = [mark for index, each in enumerate(panels.items()) for mark in _panel(*each, index * _PANEL_WIDTH)]
    legend = "Times as fast, on one core. The tick is the target; orange misses it."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" fill="{_INK}"'
            ' font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *marks,
            f'<text x="{_LABEL_WIDTH}" y="{height - 10}" fill="#666">{legend}</text>',
            "</svg>",
        ]
    )


if __name__ == "__main__":
    print(chart(Path(sys.argv[1]).read_text("utf-8")))
