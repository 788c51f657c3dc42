"""Still image decoding, with EXIF orientation and transparency applied as an image viewer would."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from agent.errors import NarratorError
from agent.media.frames import Frame, Pixels
from agent.media.limits import MAX_IMAGE_PIXELS
from agent.media.truncation import is_truncated

# An allowlist, because Pillow would also claim MPEG video and pass EPS to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000")
# The largest input side of any model. Larger images are downscaled toward it.
_TARGET_SIDE = 768
_pixel_limit_lock = threading.Lock()


def read_image(path: Path) -> Frame | None:
    """Return the upright image, downscaled if it is large, or None if the file is not a still image."""
    from pillow_heif import register_heif_opener  # Only on demand, because it loads libheif and its codecs.

    register_heif_opener()
    try:
        with _override_pixel_limit(), Image.open(path, formats=_FORMATS) as image:
            if image.format == "GIF" and getattr(image, "is_animated", False):
                return None
            if image.format == "HEIF" and is_truncated(path, "mov"):  # libheif would leave the missing tiles blank.
                raise EOFError
            image.draft("RGB", (_TARGET_SIDE, _TARGET_SIDE))
            ImageOps.exif_transpose(image, in_place=True)
            return Frame.from_rgb(np.asarray(_convert_to_rgb(image)))
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError:
        raise NarratorError(f"{path} is over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels. Resize it.") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or "the image is truncated or damaged"
        raise NarratorError(f"Cannot read {path}: {cause}. Check the path and the file.") from None


def convert_image(image: Image.Image) -> Frame:
    """Return an upright copy of a caller's image, downscaled if it is large."""
    _check_size(*image.size, "image")
    try:
        return Frame.from_rgb(np.asarray(_convert_to_rgb(ImageOps.exif_transpose(image))))
    except (OSError, SyntaxError, ValueError, AttributeError, AssertionError) as error:
        cause = str(error) or "its file was closed before it was loaded"
        raise NarratorError(f"Cannot read the PIL image: {cause}.") from None


def convert_array(pixels: Pixels) -> Frame:
    """Return a copy of `pixels`, downscaled if it is large."""
    return Frame.from_rgb(np.asarray(_convert_to_rgb(Image.fromarray(pixels))))


def validate_array(value: object, parameter: str) -> Pixels:
    """Return `value` if it is an RGB image. Otherwise raise a NarratorError that names `parameter`."""
    requirement = f"{parameter} must be a uint8 NumPy array of shape (height, width, 3), in RGB order"
    if not isinstance(value, np.ndarray):
        raise NarratorError(f"{requirement}, not {type(value).__name__}.")
    if value.dtype != np.uint8 or value.ndim != 3 or value.shape[2] != 3:
        raise NarratorError(f"{requirement}, not {value.dtype} of shape {value.shape}.")
    _check_size(value.shape[1], value.shape[0], parameter)
    return value


def _check_size(width: int, height: int, parameter: str) -> None:
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise NarratorError(f"{parameter} is {width}x{height}. Give 1 pixel to {MAX_IMAGE_PIXELS // 10**6} megapixels.")


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Replace Pillow's process-wide limit, which would reject a phone's 200 megapixels, within the block only."""
    with _pixel_limit_lock, warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        previous_limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = MAX_IMAGE_PIXELS // 2  # Pillow warns above its limit, and raises above twice that.
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, downscale by an integer factor, and composite any transparency over white."""
    if image.mode.startswith("I"):
        # `convert` would clip 16-bit greyscale to white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    image = image.reduce(max(1, min(image.size) // _TARGET_SIDE))
    if mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return image
