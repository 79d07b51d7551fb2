"""Small images, and folders of them."""

import zlib
from io import BytesIO

from PIL import Image


def picture(name, format="JPEG", mode="RGB"):
    """An image 4 high and 6 wide, whose colour depends on the name."""
    stream, seed = BytesIO(), zlib.crc32(name.encode())
    Image.new("RGB", (6, 4), tuple(seed.to_bytes(4)[:3])).convert(mode).save(stream, format)
    return stream.getvalue()


def tree(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(picture(name))
    return folder


def files_in(folder):
    """Each file's content by its path, without a dataset's own."""
    found = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not name.startswith("_")}
