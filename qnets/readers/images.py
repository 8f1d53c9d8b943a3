"""Image files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

DIMMEST = 2**12  # 12 bits that were saved as 16 stay below this, and would keep only 16 greys


def read_images(paths: Sequence[Path], size: tuple[int, int] | None = None, channels: int | None = None) -> np.ndarray:
    """Bytes (N, channels, height, width), upright. Unless told, there is one channel if all are grey, else three."""
    images, peaks = zip(*(_read(path, size, channels) for path in paths), strict=True)
    if 0 < (peak := max(peaks)) < DIMMEST:
        raise ValueError(
            f"{paths[peaks.index(peak)]} has 16 bits, but no such image passes {peak} of 65535, so they would be "
            "all but black; scale them to the full range, or save them with 8 bits"
        )
    stack = np.empty((len(images), channels or max(map(len, images)), *images[0].shape[1:]), np.uint8)
    for index, image in enumerate(images):
        if image.shape[1:] != stack.shape[2:]:
            raise ValueError(
                f"{paths[index]} has (height, width) {image.shape[1:]} but {paths[0]} has {stack.shape[2:]}; "
                "give a size to resize them to"
            )
        stack[index] = image
    return stack


def _read(path: Path, size: tuple[int, int] | None, channels: int | None) -> tuple[np.ndarray, int]:
    """The image's bytes and, if it is grey with 16 bits, its largest value (else 0)."""
    try:
        image: Image.Image
        # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is on its side.
        with path.open("rb") as file, Image.open(file) as image:
            _check_one_page(image)
            ImageOps.exif_transpose(image, in_place=True)
        peak = int(np.asarray(image).max()) if _unsigned_bits(image) == 16 else 0
        grey = channels == 1 or Image.getmodebase(image.mode) == "L"
        if image.mode.startswith(("I", "F")):  # which convert() would clip and not scale
            image = _with_8_bits(image)
        if image.has_transparency_data:  # as a viewer shows it; the colour under a clear pixel is arbitrary
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB").convert("L" if grey else "RGB")
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"cannot read the image {path}: Pillow does not know its format or depth") from error
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from error
    if size:
        image = image.resize(size[::-1], Image.Resampling.BILINEAR)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1), peak


def _check_one_page(image: Image.Image) -> None:
    """A TIFF's further pages are other images if they are as large as the first, and previews if not."""
    if image.format == "TIFF" and getattr(image, "is_animated", False):
        size = image.size
        image.seek(1)
        if image.size == size:
            raise ValueError("it is a stack of pages; save each as a file of its own")
        image.seek(0)


def _unsigned_bits(image: Image.Image) -> int | None:
    """The depth of a grey image of 12 or 16 bits, which fixes its white."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        return getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [16])[0]
    return None


def _with_8_bits(image: Image.Image) -> Image.Image:
    """A grey image of 12 bits or more, as bytes."""
    values = np.asarray(image)
    if bits := _unsigned_bits(image):
        pixels = values >> (bits - 8)
    else:
        white = 1 if image.mode == "F" else 255
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"its pixels, from {values.min():g} to {values.max():g}, are of a type with no fixed range; "
                f"scale them to [0, {white}], or save it with 8 or 16 unsigned bits"
            )
        pixels = np.rint(values * (255 / white))
    if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        pixels = 255 - pixels  # 0 is white, which Pillow heeds only up to 8 bits
    if "transparency" in image.info:
        pixels = np.where(values == image.info["transparency"], 255, pixels)
    return Image.fromarray(pixels.astype(np.uint8))
