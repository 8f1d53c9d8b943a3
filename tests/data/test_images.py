import struct

import numpy as np
import pytest
from PIL import Image

from qnets.data import image_folder
from qnets.readers import read_images

GREYS = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6)
T = Image.Transpose
# What a camera does to the upright image, by EXIF orientation.
STORED = {
    2: T.FLIP_LEFT_RIGHT,
    3: T.ROTATE_180,
    4: T.FLIP_TOP_BOTTOM,
    5: T.TRANSPOSE,
    6: T.ROTATE_90,
    7: T.TRANSVERSE,
    8: T.ROTATE_270,
}
KINDS = {
    "8": Image.fromarray(GREYS),
    "16": Image.fromarray(GREYS.astype(np.uint16) * 257),
    "16, big-endian": Image.fromarray((GREYS.astype(np.uint16) * 256 + 7).astype(">u2")),
    "32": Image.fromarray(GREYS.astype(np.int32)),
    "float": Image.fromarray(GREYS / np.float32(255)),
    **{mode: Image.fromarray(GREYS).convert(mode) for mode in ("P", "LA", "RGB", "RGBA", "CMYK")},
}


def grey(path):
    return read_images([path], channels=1)[0, 0]


@pytest.mark.parametrize(
    ("kind", "suffix", "options"),
    [
        *((kind, "tif", {}) for kind in KINDS),
        *((kind, "tif", {"compression": "tiff_lzw"}) for kind in ("8", "16", "float", "RGB")),
        *((kind, "png", {}) for kind in ("8", "16", "P", "LA", "RGB")),
        *((kind, "jpg", {"quality": 100}) for kind in ("8", "RGB", "CMYK")),
        ("RGB", "webp", {"lossless": True}),
    ],
)
def test_every_depth_loads_whole_and_upright(kind, suffix, options, tmp_path):
    for orientation, turn in STORED.items():
        (exif := Image.Exif())[274] = orientation
        KINDS[kind].transpose(turn).save(path := tmp_path / f"x.{suffix}", exif=exif, **options)
        np.testing.assert_allclose(grey(path), GREYS.astype(int), atol=2 * (suffix == "jpg"))


def write_tiff(path, bits, content, black_is_zero=1):
    """One row of two grey pixels, in forms that Pillow cannot write."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: black_is_zero, 273: 110, 278: 1, 279: len(content)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + content)
    return path


def test_rarer_depths(tmp_path):
    path = tmp_path / "x.tif"
    assert grey(write_tiff(path, 1, b"\x80")).tolist() == [[255, 0]]
    assert grey(write_tiff(path, 12, b"\xff\xf8\x00")).tolist() == [[255, 128]]
    assert grey(write_tiff(path, 16, b"\xff\xff\0\0", black_is_zero=0)).tolist() == [[0, 255]]
    (path := tmp_path / "x.pgm").write_bytes(b"P5 2 1 4095 \x0f\xff\x08\x00")
    assert grey(path).tolist() == [[255, 128]]
    KINDS["16"].save(path := tmp_path / "x.png", transparency=10 * 257)
    assert grey(path)[0, :3].tolist() == [0, 255, 20]
    KINDS["LA"].save(path)
    assert read_images([path]).shape == (1, 1, 4, 6)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (GREYS.astype(np.int32) * 100, "no fixed range"),
        (GREYS.astype(np.int32) - 1, "no fixed range"),
        (GREYS.astype(np.float32), "no fixed range"),
        (GREYS * np.float32("nan"), "no fixed range"),
        (GREYS.astype(np.uint16) * 16, "all but black"),
    ],
)
def test_an_image_whose_white_is_unknown_is_named(pixels, message, tmp_path):
    Image.fromarray(pixels).save(tmp_path / "x.tif")
    with pytest.raises(ValueError, match=rf"x\.tif.*{message}"):
        grey(tmp_path / "x.tif")


def test_a_dark_image_among_bright_ones_is_dark(tmp_path):
    Image.fromarray(GREYS.astype(np.uint16)).save(tmp_path / "dark.png")
    KINDS["16"].save(tmp_path / "bright.png")
    assert read_images([tmp_path / "dark.png", tmp_path / "bright.png"]).max((1, 2, 3)).tolist() == [0, 230]


def test_a_stack_is_refused_and_a_preview_is_passed_over(tmp_path):
    KINDS["8"].save(path := tmp_path / "x.tif", save_all=True, append_images=[Image.new("L", (3, 2))])
    assert np.array_equal(grey(path), GREYS)
    KINDS["8"].save(path, save_all=True, append_images=[Image.new("L", (6, 4))])
    with pytest.raises(ValueError, match="stack of pages"):
        grey(path)


def fill(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for index in range(3):
            KINDS["8"].save(root / folder / f"{index}.png")


def counts(root):
    train, test = image_folder(root)
    return dict(zip(train.classes, np.bincount([*train.y, *test.y]).tolist(), strict=True))


def test_linked_folders_load_once(tmp_path):
    fill(tmp_path, "set/a", "elsewhere/more", "elsewhere/b")
    links = {
        "set/a/more": "elsewhere/more",
        "set/a/again": "elsewhere/more",
        "set/b": "elsewhere/b",
        "set/a/self": "set/a",
        "set/self": "set",
        "elsewhere/more/back": "set/a",
        "elsewhere/b/root": "set",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert counts(tmp_path / "set") == {"a": 6, "b": 3}
    (tmp_path / "set/c").symlink_to(tmp_path / "unmounted")
    with pytest.raises(FileNotFoundError, match="c leads nowhere"):
        image_folder(tmp_path / "set")


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["car", "train"], {"car": 3, "train": 3}),
        (["car", "test", "train"], {"car": 3, "test": 3, "train": 3}),
        (["car", "Train", "Train/steam"], {"Train": 6, "car": 3}),
        (["car/red", "train/steam"], {"car": 3, "train": 3}),
        (["train/car", "train/train", "test/train"], {"car": 3, "train": 6}),
    ],
)
def test_a_class_may_be_called_train(folders, expected, tmp_path):
    fill(tmp_path, *folders)
    assert counts(tmp_path) == expected
