"""Results as text for people."""

import sys
from typing import TYPE_CHECKING, Any

from shardmill.formats import FORMATS
from shardmill.summaries.wording import counted, printable, size_text

if TYPE_CHECKING:
    from shardmill.dataset.places import Place
    from shardmill.job.plan import Outcome
    from shardmill.summaries.verification import Verdict


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def summarise(outcome: "Outcome", place: "Place", seconds: float) -> dict[str, Any]:
    manifest = outcome.manifest
    written = [shard for shard in manifest.shards if outcome.run in shard.path or place.is_file] if outcome.run else []
    sizes = [shard.bytes for shard in written]
    return {
        "output": place.path,
        "format": manifest.format,
        "compression": manifest.compression,
        "rows": sum(shard.records for shard in written),
        "shards": len(sizes),
        "bytes": sum(sizes),
        "total_rows": manifest.records,
        "smallest_shard": min(sizes, default=0),
        "largest_shard": max(sizes, default=0),
        "seconds": round(seconds, 3),
        "glob": place.glob(manifest),
        "splits": {
            split: {
                "rows": sum(shard.records for shard in written if manifest.split_of(shard) == split),
                "glob": place.glob(manifest, split),
            }
            for split in manifest.splits
        },
        "notes": outcome.notes,
    }


def job_text(summary: dict[str, Any]) -> str:
    if not summary["shards"]:
        return "\n".join(map(printable, ["Wrote nothing.", *summary["notes"]]))
    is_tfrecord, seconds = FORMATS[summary["format"]].has_records, max(summary["seconds"], 0.001)
    spread = f" ({size_text(summary['smallest_shard'])} to {size_text(summary['largest_shard'])} each)"
    compression = (
        "" if summary["compression"] == "none" else f' with compression_type="{summary["compression"].upper()}"'
    )
    lines = [
        f"Wrote {counted(summary['rows'], 'row')} to {counted(summary['shards'], 'shard' if is_tfrecord else 'file')},"
        f" {size_text(summary['bytes'])}{spread if summary['shards'] > 1 else ''}, in {seconds:.1f} s"
        f" ({size_text(summary['bytes'] / seconds)}/s).",
        *[f"The dataset now has {counted(summary['total_rows'], 'row')}."] * (summary["total_rows"] != summary["rows"]),
        *summary["notes"],
    ]
    heading, ending = ("For trainers", compression) if is_tfrecord else ("Output", "")
    lines += [
        f"{heading}, {name} ({counted(split['rows'], 'row')}): {split['glob']}{ending}"
        for name, split in summary["splits"].items()
    ] or [f"{heading}: {summary['glob']}{ending}"]
    return "\n".join(map(printable, lines))


def verdict_text(verdict: "Verdict") -> str:
    if verdict.faults:
        return f"Found {counted(len(verdict.faults), 'fault')}."
    amount = f"{counted(verdict.records, 'record')} in {counted(verdict.files, 'file')}"
    text = f"Intact: {amount}, {size_text(verdict.bytes)}."
    if verdict.unlisted:
        text += f"\nNo manifest lists {counted(verdict.unlisted, 'file')}, so a cut between two records would not show."
    return text
