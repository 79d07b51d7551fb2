"""The report as one page that needs no other file."""

import base64
import hashlib
from importlib.resources import files

from shardmill.cli.rendering import counted, size_text
from shardmill.cli.stats import charts, wording
from shardmill.cli.stats.markup import Content, Markup, tag
from shardmill.cli.stats.wording import Report, percent, value

_MOST_OPEN = 12  # with more features than this, each starts folded to one line
_MOST_HEAVY = 6
_MOST_CATEGORIES = 6  # numbers with no more distinct values than this are listed, not binned
_CAPTIONS = {"values": "Values", "byte_lengths": "Bytes in a value", "lengths": "Values in a record"}


def html(report: Report) -> str:
    style, script = (Markup(files(__package__).joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # Whatever the data holds, the browser then fetches nothing and runs no other script.
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    first, *others = report["input"]
    title = first + (f" and {len(others):,} more" if others else "")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Statistics of {title}"),
        tag("style", style),
    )
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p", wording.headline(report))),
        tag("div.panels", _splits(report), _shards(report), _heaviest(report["features"])),
        _features(report),
        tag("footer", (tag("p", line) for line in (wording.accuracy(report), *report["notes"]))),
        tag("script", script),
    )
    return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"


def _splits(report: Report) -> Content:
    total = max(report["records"], 1)
    rows = [
        tag(
            f"div.ranking.{charts.colour(index)}",
            tag("span.value", name),
            charts.meter(records / total, percent(records, total)),
            tag("small", counted(records, "record")),
        )
        for index, (name, records) in enumerate(report["splits"].items())
    ]
    return rows and tag("section", tag("h2", "Splits"), rows)


def _shards(report: Report) -> Markup:
    shards, limits = report["shards"], report["shard_size"]
    remark = None
    if limits:
        below = sum(shard["bytes"] < limits[0] for shard in shards)
        above = sum(shard["bytes"] > limits[1] for shard in shards)
        places = {"in range": len(shards) - below - above, "below": below, "above": above}
        remark = ", ".join(f"{count:,} {place}" for place, count in places.items() if count)
    heading = tag("h2", "Shard sizes" if limits else "File sizes", tag("small", remark))
    return tag("section.wide", heading, charts.shard_sizes(shards, list(report["splits"]), limits))


def _heaviest(features: list[Report]) -> Markup:
    heaviest = sorted(features, key=lambda feature: -feature["bytes"])[:_MOST_HEAVY]
    rows = [
        [
            tag("span.value", each["key"], title=each["key"]),
            charts.meter(each["bytes"] / max(heaviest[0]["bytes"], 1), percent(each["byte_share"])),
        ]
        for each in heaviest
    ]
    return tag("section", tag("h2", "Share of the bytes"), tag("div.ranking.all", rows))


def _features(report: Report) -> Markup:
    features = report["features"]
    orders = {
        "place": "In column order",
        "flags": "Flagged first",
        "bytes": "Largest first",
        "missing": "Sparsest first",
    }
    tools = tag(
        "div.tools",
        tag("h2", "Features", tag("small", id="shown")),
        tag("input", id="filter", type="search", placeholder="Filter by name, type or flag", aria_label="Filter"),
        tag("select", (tag("option", text, value=key) for key, text in orders.items()), id="order", aria_label="Order"),
        tag("button", "Open or fold all", id="fold"),
    )
    headings = ("Feature", "Type", "Present", "Range or commonest", "Spread", "Bytes")
    rows = [_feature(feature, place, len(features) <= _MOST_OPEN) for place, feature in enumerate(features)]
    return tag(
        "main", tools, tag("div.line.headings", (tag("span", each) for each in headings)), tag("div", rows, id="all")
    )


def _feature(feature: Report, place: int, is_open: bool) -> Markup:
    flags = list(wording.flags(feature))
    spread = next((feature[name] for name in _CAPTIONS if feature[name]), None)
    common = ", ".join(value(each["value"]) for each in feature["commonest"][:5])
    line = tag(
        "summary.line",
        tag("span.name", tag("b", feature["key"]), (tag("em", flag) for flag in flags)),
        tag("code", wording.type_name(feature)),
        charts.meter(feature["present"] / max(feature["present"] + feature["missing"], 1), wording.presence(feature)),
        tag("span.value", wording.span(feature["values"]) or common or (spread and f"{wording.span(spread)} bytes")),
        tag("span.spark", spread and charts.bars(spread, max(charts.shares(spread)))),
        tag("span", percent(feature["byte_share"]), title=f"{size_text(feature['bytes'])} before compression"),
    )
    return tag(
        "details.all",
        line,
        tag("div.sides", _sides(feature)),
        open="" if is_open else None,
        data_words=" ".join([feature["key"], wording.type_name(feature), *flags]),
        data_place=-place,
        data_flags=len(flags),
        data_bytes=feature["bytes"],
        data_missing=feature["missing"],
    )


def _sides(feature: Report) -> list[Markup]:
    """A column for each split. Heights are shares of the split, so that small and large splits compare."""
    parts: dict[str, Report] = feature["splits"] or {"": feature}
    is_binned = feature["values"] and (feature["distinct"] or _MOST_CATEGORIES + 1) > _MOST_CATEGORIES
    tops = {
        name: max((max(charts.shares(own[name])) for own in parts.values() if own[name]), default=1)
        for name in _CAPTIONS
        if feature[name] and (is_binned or name != "values")
    }
    common_top = max(
        (own["commonest"][0]["count"] / own["count"] for own in parts.values() if own["commonest"]), default=1
    )
    sides = []
    for index, (split, own) in enumerate(parts.items()):
        blocks = [_spread(name, own[name], feature[name], top) for name, top in tops.items() if own[name]]
        if own["commonest"] and (not is_binned or own["commonest"][0]["count"] > max(own["count"] / 20, 1)):
            listed = charts.commonest(own, common_top, 3 if is_binned else 10)
            blocks.insert(int(bool(is_binned)), tag("div", tag("h4", "Commonest"), listed))
        facts = [
            f"{wording.presence(own)} present",
            *[f"{own['distinct'] or 0:,} distinct"] * bool(own["distinct"]),
            *[f"mean {value(own['values']['mean'])}" for _ in range(1) if own["values"] and not is_binned],
            *wording.oddities(own),
            f"{percent(own['byte_share'])} of the bytes",
        ]
        heading = tag("h3", split, tag("small", " · ".join(facts)))
        sides.append(tag(f"div.side.{charts.colour(index if feature['splits'] else None)}", heading, blocks))
    return sides


def _spread(name: str, spread: Report, whole: Report, top: float) -> Markup:
    if whole["min"] == whole["max"]:
        return tag("div", tag("h4", f"{_CAPTIONS[name]}: always {value(whole['min'])}"))
    quantiles = spread["quantiles"]
    figures = {
        "min": spread["min"],
        "5%": quantiles["5"],
        "median": quantiles["50"],
        "mean": spread["mean"],
        "95%": quantiles["95"],
        "max": spread["max"],
    }
    listed = (tag("div", tag("dt", label), tag("dd", value(figure), title=figure)) for label, figure in figures.items())
    return tag("div", tag("h4", _CAPTIONS[name]), charts.histogram(spread, whole, top), tag("dl", listed))
