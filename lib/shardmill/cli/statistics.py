"""What `stats` prints. No cell is squeezed to fit the window, so that a pager and grep both work."""

from rich.cells import cell_len

from shardmill.summaries import wording
from shardmill.summaries.wording import Report, figure, percent, printable, value

_HEADINGS = ["feature", "type", "present", "bytes", "length", "range", "mean", "median", "commonest", "notes"]
_ON_THE_RIGHT = ("present", "bytes", "mean", "median")


def text(report: Report) -> str:
    rows = []
    for feature in report["features"]:
        flags = ", ".join(wording.flags(feature))
        rows.append([printable(feature["key"]), wording.type_name(feature), *_cells(feature), flags])
        for name, own in feature["splits"].items():
            rows.append([f"  {printable(name)}", "", *_cells(own), ", ".join(wording.oddities(own))])
    splits = [
        f"{printable(name)} {records:,} ({percent(records, report['records'])})"
        for name, records in report["splits"].items()
    ]
    head = [wording.headline(report), *[f"Splits: {', '.join(splits)}"] * bool(splits)]
    return "\n".join([*head, "", *_aligned(rows), "", wording.accuracy(report), *map(printable, report["notes"])])


def _cells(figures: Report) -> list[str]:
    values, sizes = figures["values"], wording.span(figures["byte_lengths"])
    return [
        wording.presence(figures),
        percent(figures["byte_share"]),
        wording.span(figures["lengths"]),
        wording.span(values) or (sizes and f"{sizes} bytes"),
        figure(values["mean"]) if values else "",
        figure(values["quantiles"]["50"]) if values else "",
        ", ".join(
            f"{value(each['value'], 20)} ({percent(each['count'], figures['count'])})"
            for each in figures["commonest"][: 1 if values else 2]
            if each["count"] > 1
        ),
    ]


def _aligned(rows: list[list[str]]) -> list[str]:
    columns = []
    for heading, *cells in zip(_HEADINGS, *rows, strict=True):
        if any(cells):
            width = max(map(cell_len, [heading, *cells]))
            padded = [(cell, " " * (width - cell_len(cell))) for cell in (heading, "-" * width, *cells)]
            columns.append([gap + cell if heading in _ON_THE_RIGHT else cell + gap for cell, gap in padded])
    return ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
