"""From COCO's JSON to the records of TensorFlow's Object Detection API.

Run: python examples/coco_to_detection.py instances.json IMAGES OUTPUT
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shardmill

BOX = {f"image/object/bbox/{edge}": "list<float32>" for edge in ("xmin", "xmax", "ymin", "ymax")}
SCHEMA = shardmill.Schema.of(
    {
        "image/encoded": "string",  # a path, until load_files puts the file in its place
        "image/filename": "string",
        "image/source_id": "string",
        "image/format": "string",
        "image/height": "int64",
        "image/width": "int64",
        **BOX,
        "image/object/class/label": "list<int64>",
        "image/object/class/text": "list<string>",
        "image/object/is_crowd": "list<int64>",
        "image/object/area": "list<float32>",
    }
)


def rows(coco: dict[str, Any]) -> Iterator[dict[str, Any]]:
    names = {category["id"]: category["name"] for category in coco["categories"]}
    objects = defaultdict(list)
    for annotation in coco["annotations"]:
        objects[annotation["image_id"]].append(annotation)
    for image in coco["images"]:
        own, width, height, name = objects[image["id"]], image["width"], image["height"], image["file_name"]
        # COCO gives a corner and a size in pixels, and the records give edges as shares of the image.
        boxes = [each["bbox"] for each in own]
        edges = [(x / width, (x + w) / width, y / height, (y + h) / height) for x, y, w, h in boxes]
        yield {
            "image/encoded": name,
            "image/filename": name,
            "image/source_id": str(image["id"]),
            "image/format": Path(name).suffix[1:].lower().replace("jpg", "jpeg"),
            "image/height": height,
            "image/width": width,
            **{key: [min(max(box[side], 0.0), 1.0) for box in edges] for side, key in enumerate(BOX)},
            "image/object/class/label": [each["category_id"] for each in own],
            "image/object/class/text": [names[each["category_id"]] for each in own],
            "image/object/is_crowd": [each.get("iscrowd", 0) for each in own],
            "image/object/area": [float(each.get("area", each["bbox"][2] * each["bbox"][3])) for each in own],
        }


def main(annotations: Path, images: Path, output: Path) -> None:
    coco = json.loads(annotations.read_bytes())
    shardmill.write(rows(coco), output, schema=SCHEMA, load_files="image/encoded", files_root=images, mode="overwrite")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
