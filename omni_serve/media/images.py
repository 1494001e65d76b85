"""Reads the images that callers send, as they look in a viewer, and encodes those that models make."""

import io
import struct
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from omni_serve.media.png import encode_png

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

Pixels = NDArray[np.uint8]
"""[height, width, 3], in sRGB."""
ImageFormat = Literal["png", "jpeg", "webp"]

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"mif1", b"msf1")
_MAX_DECODED_PIXELS = 4096 * 4096
"""A larger image is scaled down to about this as it is read. No model takes in a tenth of it."""
_CONVERSION_QUALITY = 95
_MAX_PNG_METADATA_BYTES = 2**24
"""Of one compressed chunk. An editor's history or a colour profile can exceed Pillow's own limit of 1 MiB."""
_WHITE_IS_ZERO = 0
"""A TIFF's photometric interpretation."""
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)
"""Each of Pillow's decoders has its own."""


class ImageError(Exception):
    """The message completes a sentence that begins with the field's name."""


def image_size(data: bytes) -> tuple[int, int] | None:
    """The width and height, from the header alone, without decoding. None if `data` is not an image."""
    try:
        with _open(data) as image:
            return image.size
    except _DECODER_ERRORS:
        return None


def is_heic(data: bytes) -> bool:
    """The format of an iPhone's photos, which Pillow reads only through a plugin."""
    return data[4:8] == b"ftyp" and data[8:12] in _HEIC_BRANDS


def decode_image(data: bytes) -> Pixels:
    """Upright by its EXIF tag, in sRGB by its colour profile, and on white where it is transparent.

    Of an animation, it is the first frame. Check `image_size` first.
    """
    from PIL import Image

    image, profile = _read_upright(data)
    alpha = None
    if image.has_transparency_data:
        alpha = image.convert("RGBA").getchannel("A")
        image = image.convert("L" if image.mode in ("L", "LA") else "RGBA")
    image = _to_srgb(image, profile)
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    return np.asarray(_limited(image))


def decode_mask(data: bytes) -> NDArray[np.uint8]:
    """[height, width]: 255 where the image is transparent. It is turned and scaled as by `decode_image`."""
    image, _ = _read_upright(data)
    return 255 - np.asarray(_limited(image.convert("RGBA").getchannel("A")))


def convert_to_jpeg(data: bytes) -> bytes:
    return encode_image(decode_image(data), "jpeg", _CONVERSION_QUALITY)


def encode_image(pixels: Pixels, image_format: ImageFormat, quality: int) -> bytes:
    """`quality` is from 0 to 100. PNG, which loses nothing, has no use for it."""
    if image_format == "png":
        return encode_png(pixels)
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, quality=quality)
    return file.getvalue()


def _open(data: bytes) -> "ImageFile":
    from PIL import Image, PngImagePlugin

    Image.MAX_IMAGE_PIXELS = None  # The caller has a lower limit, and a clearer message.
    PngImagePlugin.MAX_TEXT_CHUNK = _MAX_PNG_METADATA_BYTES
    if not is_heic(data):
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    from pillow_heif import register_heif_opener

    register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return Image.open(io.BytesIO(data), formats=("AVIF", "HEIF"))  # The two formats share some brands.


def _read_upright(data: bytes) -> tuple["Image", bytes | None]:
    """With its colour profile."""
    from PIL import ImageOps

    try:
        with _open(data) as stored:
            profile = stored.info.get("icc_profile")
            if "transparency" in stored.info and any(tile.args == "RGB;16B" for tile in stored.tile):
                # Pillow narrows the samples, but not the colour that stands for transparent.
                stored.info["transparency"] = tuple(level >> 8 for level in stored.info["transparency"])
            stored.load()
            # Viewers ignore broken EXIF data. Pillow turns the picture before it fails to rewrite a malformed tag.
            with suppress(SyntaxError, TypeError, AttributeError, struct.error):
                ImageOps.exif_transpose(stored, in_place=True)
            return _with_eight_bits(stored), profile
    except _DECODER_ERRORS as error:
        raise ImageError(f"is damaged or cut short: {str(error).strip().rstrip('.')}.") from None


def _limited(image: "Image") -> "Image":
    from PIL import Image, ImageOps

    scale = (_MAX_DECODED_PIXELS / (image.width * image.height)) ** 0.5
    return ImageOps.scale(image, scale, Image.Resampling.LANCZOS) if scale < 1 else image


def _with_eight_bits(image: "Image") -> "Image":
    """Pillow narrows 16-bit colour as it reads it, but would clip 16-bit grey at 255."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        levels = np.asarray(image)
        black, white = _black_and_white(image)
        grey = Image.fromarray(((levels - black) * (255 / (white - black))).round().astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
        return grey
    if image.mode in ("I", "F"):
        raise ImageError("has 32-bit samples, whose range is not known. Save it with 8 or 16 bits.")
    return image


def _black_and_white(grey: "Image") -> tuple[float, float]:
    """Their levels. Above 8 bits, Pillow leaves a TIFF's samples as stored: with 12 bits, or with zero for white."""
    from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, TiffImageFile

    tags: Mapping[int, Any] = grey.tag_v2 if isinstance(grey, TiffImageFile) else {}
    highest = 2.0 ** tags.get(BITSPERSAMPLE, (16,))[0] - 1
    return (highest, 0.0) if tags.get(PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else (0.0, highest)


def _to_srgb(image: "Image", profile: bytes | None) -> "Image":
    from PIL import ImageCms

    if image.mode not in ("L", "CMYK"):
        image = image.convert("RGB")
    if profile:
        with suppress(ImageCms.PyCMSError):  # Viewers too ignore a profile that is broken or is for other channels.
            source = io.BytesIO(profile)
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    return image.convert("RGB")
