import gzip
import io
import struct
import subprocess
import sys
import zlib
from contextlib import suppress

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps

from drusen.errors import DrusenError
from drusen.io.images import load_image, read_image, read_image_size, suppress_decoder_logs
from tests.io.encoders import (
    ADOBE_RGB,
    PROPHOTO,
    build_icc_profile,
    convert_from_srgb,
    encode_dicom,
    encode_image,
    encode_jp2,
    encode_tiff,
    make_exif,
    write_file,
)
from tests.support import ROOT, make_fundus_image

RGB = make_fundus_image(0)[0]
RGB_16_BIT = RGB * np.uint16(257)
JPEG = encode_image(RGB, "JPEG", quality=97, subsampling=0)
LOSSLESS_FILES = {
    "a.png": encode_image(RGB, "PNG"),
    "ö [1], =.PNG": encode_image(RGB, "PNG"),
    "png_in_disguise.jpg": encode_image(RGB, "PNG"),
    "a.bmp": encode_image(RGB, "BMP"),
    "a.ppm": encode_image(RGB, "PPM"),
    "a.ppm.gz": gzip.compress(encode_image(RGB, "PPM")),
    "a.webp": encode_image(RGB, "WEBP", lossless=True),
    "a.jp2": encode_image(RGB, "JPEG2000"),
    "16_bit.jp2": imagecodecs.jpeg2k_encode(RGB_16_BIT, reversible=True),
    "a.dcm": encode_dicom(RGB),
    "a.TIF": encode_image(RGB, "TIFF"),
    "lzw.tif": encode_image(RGB, "TIFF", compression="tiff_lzw"),
    "lzma.tif": encode_tiff(RGB, compression="lzma"),
    "tiled.tif": encode_tiff(RGB, tile=(32, 32), compression="zlib"),
    "int64.tif": encode_tiff(RGB.astype(np.int64), photometric="rgb"),
    "float.tif": encode_tiff(RGB / np.float32(255), photometric="rgb"),
    "12_bit.tif": encode_tiff(RGB_16_BIT >> 4, bitspersample=12),
    "planar.tif": encode_tiff(
        np.moveaxis(RGB_16_BIT, 2, 0), photometric="rgb", planarconfig="separate"
    ),
    "thumbnail_first.tif": encode_tiff(RGB[::8, ::8], RGB),
    "pyramid.tif": encode_tiff(RGB, RGB[::2, ::2]),
}


@pytest.fixture
def decode(tmp_path):
    return lambda content, name="a": read_image(write_file(tmp_path / name, content))


def decode_with_pillow(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


@pytest.mark.parametrize("name", LOSSLESS_FILES)
def test_lossless_formats_give_the_same_pixels(tmp_path, name):
    path = write_file(tmp_path / name, LOSSLESS_FILES[name])
    pixels = read_image(path)
    assert_array_equal(pixels, RGB)
    assert pixels.dtype == np.uint8 and pixels.flags.c_contiguous and pixels.flags.writeable
    assert read_image_size(path) == (170, 150)


@pytest.mark.parametrize(
    ("mode", "image_format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "JPEG", {"keep_rgb": True}),
        ("RGB", "JPEG", {"restart_marker_rows": 1}),
        ("RGB", "MPO", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        *((mode, "PNG", {}) for mode in ("RGBA", "P", "L", "LA", "1")),
        *((mode, "TIFF", {}) for mode in ("RGBA", "P", "L", "LA", "1", "CMYK")),
        ("RGB", "TIFF", {"compression": "jpeg"}),
        ("P", "GIF", {}),
    ],
)
def test_color_modes_match_pillow(decode, mode, image_format, options):
    content = encode_image(Image.fromarray(RGB).convert(mode), image_format, **options)
    expected = decode_with_pillow(content)
    assert_allclose(decode(content), expected, atol=1)
    assert_allclose(read_image(Image.open(io.BytesIO(content))), expected, atol=1)


def test_tiff_variants(decode, tmp_path):
    green = RGB[..., 1]
    assert_array_equal(decode(encode_tiff(green >> 4, bitspersample=4))[..., 0], (green >> 4) * 17)
    assert_array_equal(decode(encode_tiff(~green, photometric="miniswhite"))[..., 0], green)
    assert_allclose(
        decode(encode_image(Image.fromarray(RGB).convert("YCbCr"), "TIFF")), RGB, atol=3
    )
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(RGB, 2, 0), imagej=True)
    assert_array_equal(read_image(tmp_path / "a.tif"), RGB)
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(RGB[::8, ::8], subifds=1, subfiletype=1)
        writer.write(RGB)
    assert_array_equal(read_image(tmp_path / "a.tif"), RGB)
    with pytest.raises(DrusenError, match="holds 2 images"):
        decode(encode_tiff(RGB, RGB[:, ::-1]))
    with pytest.raises(DrusenError, match="CIELAB is not supported"):
        decode(encode_tiff(RGB, photometric="cielab"))


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_bit_depth_inside_16_bit_samples_is_inferred(decode, bits, suffix):
    samples = np.round(RGB * ((2**bits - 1) / 255)).astype(np.uint16)
    assert_array_equal(decode(cv2.imencode(suffix, samples[..., ::-1])[1].tobytes()), RGB)


@pytest.mark.parametrize(("dtype", "step"), [("uint16", 257), ("int32", 257), ("float32", 1 / 255)])
def test_deep_pil_images_and_arrays_are_not_clipped(dtype, step):
    assert_array_equal(read_image(RGB.astype(dtype) * step), RGB)
    image = Image.fromarray(RGB[..., 1].astype(dtype) * step)
    assert_array_equal(read_image(image), read_image(RGB[..., 1]))


@pytest.mark.parametrize("source", [np.moveaxis(RGB, 2, 0), RGB[None], RGB[:0], RGB - 1.0, None])
def test_invalid_arrays_are_refused(source):
    with pytest.raises(DrusenError, match=r"the image: (expected|pixel values)"):
        read_image(source)


@pytest.mark.parametrize(("primaries", "gamma"), [(ADOBE_RGB, 2.2), (PROPHOTO, 1.8)])
def test_icc_profiles_are_converted_to_srgb(decode, primaries, gamma):
    profile = build_icc_profile(primaries, gamma)
    converted = convert_from_srgb(RGB, primaries, gamma)
    pixels = np.round(255 * converted).astype(np.uint8)
    assert np.abs(pixels.astype(int) - RGB).mean() > 4
    png = encode_image(pixels, "PNG", icc_profile=profile)
    for decoded in [
        decode(png),
        read_image(Image.open(io.BytesIO(png))),
        decode(encode_image(pixels, "JPEG", icc_profile=profile, quality=100, subsampling=0)),
        decode(encode_image(pixels, "WEBP", icc_profile=profile, lossless=True)),
        decode(encode_jp2(pixels, profile)),
        decode(encode_dicom(pixels, ICCProfile=profile)),
    ]:
        assert np.abs(decoded.astype(int) - RGB).mean() < 1


def test_a_linear_16_bit_profile_keeps_its_precision(decode):
    pixels = np.round(65535 * convert_from_srgb(RGB, PROPHOTO, 1)).astype(np.uint16)
    assert_allclose(
        decode(encode_tiff(pixels, iccprofile=build_icc_profile(PROPHOTO, 1))), RGB, atol=1
    )


def test_adobe_rgb_marked_only_in_exif(decode):
    exif = Image.Exif()
    exif[0x8769] = {0xA001: 0xFFFF, 0xA005: {1: "R03"}}
    pixels = np.round(255 * convert_from_srgb(RGB, ADOBE_RGB, 2.2)).astype(np.uint8)
    decoded = decode(encode_image(pixels, "JPEG", exif=exif, quality=100, subsampling=0))
    assert np.abs(decoded.astype(int) - RGB).mean() < 1


def test_srgb_and_corrupt_profiles_change_nothing(decode):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for profile in srgb, srgb[:140], b"none":
        assert_array_equal(decode(encode_image(RGB, "PNG", icc_profile=profile)), RGB)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_exif_orientation_is_applied(tmp_path, orientation, image_format):
    path = write_file(tmp_path / "a", encode_image(RGB, image_format, exif=make_exif(orientation)))
    with Image.open(io.BytesIO(path.read_bytes())) as pil_image:
        expected = np.asarray(ImageOps.exif_transpose(pil_image))
    image = load_image(path)
    assert_array_equal(image.rgb, expected)
    assert image.orientation == orientation
    with Image.open(path) as pil_image:
        assert_array_equal(read_image(pil_image), expected)


@pytest.mark.parametrize("exif", [bytes(20), b"II*\0\x08"])
def test_corrupt_exif_beside_valid_pixels_is_ignored(decode, exif):
    content = encode_image(RGB, "JPEG", quality=97, subsampling=0, exif=b"Exif\0\0" + exif)
    with suppress_decoder_logs():
        assert_array_equal(decode(content), decode(JPEG))


@pytest.mark.parametrize("name", [*LOSSLESS_FILES, "a.jpg"])
def test_truncated_files_are_reported_by_name(decode, name, capfd):
    content = LOSSLESS_FILES.get(name, JPEG)
    for length in 0, 30, len(content) // 2:
        with suppress_decoder_logs(), pytest.raises(DrusenError, match=r"short.*(empty|corrupt)"):
            decode(content[:length], f"short {name}")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}])
def test_jpeg_damage_is_reported(decode, options):
    content = encode_image(RGB, "JPEG", quality=97, subsampling=0, **options)
    rng = np.random.default_rng(0)
    for offset in range(1024, len(content) - 1024, 512):
        head, tail = content[:offset], content[offset + 512 :]
        for damaged in [
            head + b"\xff\xd9",
            head + bytes(len(content) - offset) + b"\xff\xd9",
            head + bytes(512) + tail,
            head + rng.bytes(512) + tail,
        ]:
            with pytest.raises(DrusenError, match="truncated or corrupt"):
                decode(damaged)


def test_harmless_jpeg_irregularities_are_accepted(decode):
    tables_offset = JPEG.index(b"\xff\xdb")
    spectral_offset = JPEG.index(b"\xff\xda") + 11
    for content in [
        JPEG[:tables_offset] + bytes(2) + JPEG[tables_offset:],
        JPEG[:-2] + bytes(300) + JPEG[-2:],
        JPEG + b"a vendor's trailer",
        JPEG.replace(b"JFIF\0\x01", b"JFIF\0\x02"),
        JPEG[:spectral_offset] + bytes(3) + JPEG[spectral_offset + 3 :],
    ]:
        assert_array_equal(decode(content), decode_with_pillow(JPEG))


@pytest.mark.parametrize("options", [{"optimize": True}, {"progressive": True}])
def test_zero_bytes_that_encode_a_flat_background_are_not_damage(decode, options):
    content = encode_image(np.pad(RGB, ((400, 400), (400, 400), (0, 0))), "JPEG", **options)
    assert bytes(512) in content
    assert_array_equal(decode(content), decode_with_pillow(content))


@given(
    st.sampled_from([JPEG, *LOSSLESS_FILES.values()]), st.integers(0, 700), st.binary(max_size=6)
)
def test_a_mutated_header_raises_nothing_but_a_drusen_error(
    tmp_path_factory, content, offset, junk
):
    path = tmp_path_factory.getbasetemp() / "mutated"
    path.write_bytes(content[:offset] + junk + content[offset + len(junk) :])
    with suppress_decoder_logs(), suppress(DrusenError):
        assert read_image(path).shape[2] == 3


def test_huge_images_are_refused_from_the_header(decode):
    png = bytearray(LOSSLESS_FILES["a.png"])
    png[16:24] = struct.pack(">II", 11000, 10000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    tiff = io.BytesIO(LOSSLESS_FILES["lzma.tif"])
    with tifffile.TiffFile(tiff) as file:
        for tag in "ImageWidth", "ImageLength":
            file.pages[0].tags[tag].overwrite(20000)
    for content in png, tiff.getvalue(), encode_dicom(RGB, Rows=20000, Columns=20000):
        with suppress_decoder_logs(), pytest.raises(DrusenError, match="100 megapixels"):
            decode(content)


def test_reading_changes_no_global_state_and_works_beside_a_dl_directory(tmp_path):
    (tmp_path / "dl").mkdir()
    write_file(tmp_path / "a.dcm", LOSSLESS_FILES["a.dcm"])
    script = f"""
import logging, sys, warnings, cv2
sys.path.append({str(ROOT)!r})
log_level = cv2.utils.logging.getLogLevel()
from drusen.io import images, masks, tables
assert not {{"imagecodecs", "openpyxl", "pydicom", "simplejpeg", "tifffile"}} & sys.modules.keys()
with images.suppress_decoder_logs():
    images.read_image("a.dcm")
assert cv2.utils.logging.getLogLevel() == log_level
assert not logging.getLogger("pydicom").disabled
assert not any("PIL" in str(entry) or "pydicom" in str(entry) for entry in warnings.filters)
import dl
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
