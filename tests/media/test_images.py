"""Pictures as phones and editors save them all read as they look."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, PngImagePlugin
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from omni_serve.media.images import ImageError, convert_to_jpeg, decode_image, decode_mask, encode_image, image_size
from tests.support.diffusion import difference, photo, saved

PHOTO = photo(48, 32)
GREY = PHOTO.convert("L")
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    6: Image.Transpose.ROTATE_90,
    8: Image.Transpose.ROTATE_270,
}


@pytest.mark.parametrize("orientation", TURNS)
@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp", "tiff"])
def test_a_picture_is_turned_upright(orientation, image_format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"jpeg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(image_format, {})
    file = saved(PHOTO.transpose(TURNS[orientation]), image_format, exif=exif, **options)
    assert difference(decode_image(file), np.asarray(PHOTO)) <= (4 if image_format == "jpeg" else 0)


@pytest.mark.parametrize(
    ("image", "image_format", "looks_like"),
    [
        (GREY, "png", GREY),
        (GREY.convert("LA"), "png", GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "png", GREY),
        (Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "tiff", GREY),
        (PHOTO.convert("CMYK"), "tiff", PHOTO),
        (PHOTO.convert("RGBA"), "png", PHOTO),
        (PHOTO.convert("P"), "gif", PHOTO.convert("P")),
    ],
    ids=["grey", "grey_alpha", "16_bit_png", "16_bit_tiff", "cmyk", "alpha", "palette"],
)
def test_every_mode_gives_the_same_colours(image, image_format, looks_like):
    assert difference(decode_image(saved(image, image_format)), np.asarray(looks_like.convert("RGB"))) == 0


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_16_bit_tiff_whose_zero_is_white_is_not_a_negative(compression):
    stored = Image.fromarray(np.array([[0, 0x4040, 0xFFFF]], np.uint16))
    file = saved(stored, "tiff", tiffinfo={PHOTOMETRIC_INTERPRETATION: 0}, compression=compression)
    assert decode_image(file)[0, :, 0].tolist() == [255, 191, 0]


def test_a_12_bit_tiff_is_as_bright_as_it_looks():
    file = saved(Image.frombytes("I;16", (2, 1), bytes.fromhex("fff40400")), "tiff")
    sixteen, twelve = (struct.pack("<HHIH", BITSPERSAMPLE, 3, 1, bits) for bits in (16, 12))  # Pillow cannot write 12.
    assert decode_image(file.replace(sixteen, twelve))[0, :, 0].tolist() == [255, 64]


def test_what_is_transparent_is_white_whatever_colour_it_hides():
    rgba = Image.fromarray(np.array([[[200, 0, 0, 255], [200, 0, 0, 0], [0, 0, 0, 128]]], np.uint8))
    assert decode_image(saved(rgba)).tolist() == [[[200, 0, 0], [255, 255, 255], [127, 127, 127]]]
    keyed = Image.fromarray(np.array([[[1, 2, 3], [9, 9, 9]]], np.uint8))
    assert decode_image(saved(keyed, transparency=(1, 2, 3))).tolist() == [[[255, 255, 255], [9, 9, 9]]]


@pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (2, 3)], ids=["grey", "colour"])
def test_a_png_of_16_bits_may_name_its_transparent_colour(colour_type, channels):
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 2, 1, 16, colour_type, 0, 0, 0),
        b"tRNS": b"\x40\x10" * channels,
        b"IDAT": zlib.compress(b"\0" + b"\x40\x10" * channels + b"\x10\x10" * channels),
        b"IEND": b"",
    }
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    for name, content in chunks.items():
        PngImagePlugin.putchunk(file, name, content)
    assert decode_image(file.getvalue()).tolist() == [[[255, 255, 255], [16, 16, 16]]]
    assert decode_mask(file.getvalue()).tolist() == [[255, 0]]


def test_a_png_with_a_long_editing_history_is_read():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li>xmp.did:0</rdf:li>" * 100_000, zip=True)
    assert difference(decode_image(saved(PHOTO, pnginfo=info)), np.asarray(PHOTO)) == 0


def test_an_avif_with_a_damaged_header_is_not_an_image():
    assert image_size(saved(PHOTO, "avif").replace(b"av01", b"xxxx")) is None


def test_a_colour_profile_is_applied_and_a_broken_one_is_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert difference(decode_image(saved(PHOTO, icc_profile=swapped)), np.asarray(PHOTO)[:, :, ::-1]) <= 1
    assert difference(decode_image(saved(PHOTO, icc_profile=b"broken")), np.asarray(PHOTO)) == 0


def test_a_phones_heic_is_turned_once_and_a_damaged_one_is_refused():
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.register_heif_opener()
    upright = photo(96, 64)
    file = saved(upright.transpose(TURNS[6]), "heif", exif=exif.tobytes(), quality=-1, chroma=444)
    assert image_size(file) == (96, 64)
    assert difference(decode_image(file), np.asarray(upright)) <= 2
    converted = Image.open(io.BytesIO(convert_to_jpeg(file)))
    assert (converted.format, converted.size) == ("JPEG", upright.size)
    with pytest.raises(ImageError, match="damaged or cut short"):
        decode_image(file[:-200])


def test_a_mask_marks_what_is_transparent():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 255], [9, 9, 9, 0]]], np.uint8))
    assert decode_mask(saved(rgba)).tolist() == [[0, 255]]
    keyed = Image.fromarray(np.array([[[1, 2, 3], [9, 9, 9]]], np.uint8))
    assert decode_mask(saved(keyed, transparency=(1, 2, 3))).tolist() == [[255, 0]]


def test_samples_of_unknown_range_are_refused():
    with pytest.raises(ImageError, match="32-bit"):
        decode_image(saved(GREY.convert("F"), "tiff"))


@pytest.mark.parametrize("image_format", ["png", "webp"])
def test_broken_exif_data_is_ignored(image_format):
    file = saved(PHOTO, image_format, exif=b"not TIFF at all", lossless=True)
    assert difference(decode_image(file), np.asarray(PHOTO)) == 0


def test_a_photo_with_one_malformed_exif_tag_is_still_turned_upright():
    turned = struct.pack("<HHII", 0x0112, 3, 1, 6)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"n/a")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + resolution_as_text + bytes(4)
    assert decode_image(saved(PHOTO, "jpeg", exif=exif)).shape == (48, 32, 3)


@pytest.mark.parametrize("size", [(1, 1), (5, 2), (200, 131)])
def test_a_png_holds_the_pixels_and_its_checksums_are_right(size):
    pixels = np.array(PHOTO.resize(size))[:, ::-1]
    png = encode_image(pixels, "png", 100)
    Image.open(io.BytesIO(png)).verify()
    assert np.array_equal(Image.open(io.BytesIO(png)), pixels)
    stream = png[png.index(b"IDAT") + 4 : png.rindex(b"IEND") - 8]
    assert len(zlib.decompress(stream)) == pixels.size + len(pixels)  # Pillow stops before the stream's end.
