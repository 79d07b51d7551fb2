import json
import runpy

from oracles import ROOT, features_of, payloads_in
from pictures import picture, tree


def test_coco_becomes_the_detection_layout(tmp_path, saved):
    coco = {
        "images": [{"id": id, "file_name": f"{id}.jpg", "width": 6, "height": 4} for id in (7, 8)],
        "annotations": [{"image_id": 7, "category_id": 18, "bbox": [1.5, 1, 3, 3.5], "area": 5, "iscrowd": 0}],
        "categories": [{"id": 18, "name": "dog"}],
    }
    main = runpy.run_path(str(ROOT / "examples/coco_to_detection.py"))["main"]
    main(saved("coco.json", json.dumps(coco)), tree(tmp_path / "images", "7.jpg", "8.jpg"), tmp_path / "out")
    full, empty = map(features_of, payloads_in(tmp_path / "out"))
    assert full["image/encoded"] == [picture("7.jpg")]
    assert [full[f"image/object/bbox/{edge}"] for edge in ("xmin", "xmax", "ymin", "ymax")] == [
        [0.25],
        [0.75],
        [0.25],
        [1],
    ]
    assert (full["image/object/class/label"], full["image/object/class/text"]) == ([18], [b"dog"])
    assert empty["image/object/class/label"] == []
