"""The page's charts. Each is drawn in the colour of the text around it, and labelled in HTML."""

from collections.abc import Sequence

from shardmill.summaries.markup import Content, Markup, tag
from shardmill.summaries.wording import Report, figure, percent, short_names, size_text, value

_HEIGHT = 100
_LEAST_HEIGHT = 1.5  # so that a rare value still shows
_FEWEST_SLOTS = 12
_MOST_TITLED_BARS = 200
_COLOURS = 6


def colour(index: int | None) -> str:
    """The class of a split's colour."""
    return "all" if index is None else f"c{index % _COLOURS}"


def _bar(place: float, height: float) -> str:
    return f"M{place + 0.06:.2f} {_HEIGHT}v-{max(height * _HEIGHT, _LEAST_HEIGHT):.1f}h.88V{_HEIGHT}z" if height else ""


def _svg(width: int, label: str, *content: Content) -> Markup:
    return tag(
        "svg", content, viewBox=f"0 0 {width} {_HEIGHT}", preserveAspectRatio="none", role="img", aria_label=label
    )


def shares(spread: Report) -> list[float]:
    counts = spread["histogram"]["counts"]
    total = sum(counts)
    return [count / total for count in counts]


def bars(heights: Sequence[float], top: float) -> Markup:
    outline = "".join(_bar(place, height / top) for place, height in enumerate(heights))
    return _svg(len(heights), "histogram", tag("path", d=outline))


def _reaches(edge: object, end: str | float) -> bool:
    return edge == (float(end) if isinstance(edge, float) else end)  # a decimal's ends are text


def histogram(spread: Report, whole: Report, top: float) -> Markup:
    """`whole` is the same spread over all splits, and `top` the share at the top of the axis that they share."""
    edges = spread["histogram"]["edges"]
    low = figure(edges[0]) + ("" if _reaches(edges[0], whole["min"]) else " or less")
    high = figure(edges[-1]) + ("" if _reaches(edges[-1], whole["max"]) else " or more")
    labels = (
        [low, "log scale" if spread["histogram"]["scale"] == "log" else None, high]
        if len(edges) > 2
        else [None, low, None]
    )
    return tag(
        "div.histogram",
        tag("span.top", percent(top)),
        bars(shares(spread), top),
        tag("div.axis", (tag("span", label) for label in labels)),
    )


def thumbnail(feature: Report) -> Markup | None:
    common = [each["count"] for each in feature["commonest"]]
    spread = feature["values"] or (None if common else feature["byte_lengths"])
    heights = shares(spread) if spread else common
    return bars(heights, max(heights)) if len(heights) > 1 else None


def meter(share: float, label: str) -> Markup:
    return tag("span.meter", tag("span", tag("i", style=f"width:{share:.1%}")), tag("b", label))


def commonest(values: list[Report], count: int, top: float) -> Markup:
    rows = [
        [
            tag("span.value", value(each["value"], 80), title=each["value"]),
            meter(each["count"] / count / top, percent(each["count"], count)),
        ]
        for each in values
    ]
    return tag("div.ranking.relative", rows)


def shard_sizes(shards: Sequence[Report], splits: list[str], limits: Sequence[int] | None) -> Markup:
    places = {name: index for index, name in enumerate(splits)}
    named = zip(short_names([shard["path"] for shard in shards]), shards, strict=True)
    top = 1.08 * max([1, *(shard["bytes"] for shard in shards), *(limits or ())])
    paths: dict[tuple[str, str | None], list[str]] = {}
    for place, (name, shard) in enumerate(sorted(named, key=lambda pair: places.get(pair[1]["split"], len(places)))):
        title = f"{name}: {size_text(shard['bytes'])}" if len(shards) <= _MOST_TITLED_BARS else None
        paths.setdefault((colour(places.get(shard["split"])), title), []).append(_bar(place, shard["bytes"] / top))
    drawn = [tag(f"path.{own}", title and tag("title", title), d="".join(each)) for (own, title), each in paths.items()]
    marks = limits or [max((shard["bytes"] for shard in shards), default=0)]
    return tag(
        "div.shards",
        tag("div.band", style=f"bottom:{limits[0] / top:.1%};top:{1 - limits[1] / top:.1%}") if limits else None,
        _svg(max(len(shards), _FEWEST_SLOTS), "file sizes", drawn),
        (tag("span.mark", size_text(size), style=f"bottom:{size / top:.1%}") for size in (0, *marks)),
    )
