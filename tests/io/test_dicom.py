import io
import warnings

import imagecodecs
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import uid
from pydicom.pixels import convert_color_space

from drusen.errors import DrusenError
from drusen.io.images import load_image
from tests.io.encoders import encode_dicom, encode_image, write_file
from tests.support import make_fundus_image

RGB = make_fundus_image(0)[0]
RGB_12_BIT = np.round(RGB * (4095 / 255)).astype(np.uint16)
YBR = convert_color_space(RGB, "RGB", "YBR_FULL")
JPEG = encode_image(RGB, "JPEG", quality=95, subsampling="4:2:2")
LOSSLESS_JPEG = imagecodecs.jpeg8_encode(RGB, lossless=True, colorspace="RGB", outcolorspace="RGB")


@pytest.fixture
def load(tmp_path):
    return lambda content: load_image(write_file(tmp_path / "a.dcm", content))


def rewrite_dicom(content, edit):
    dataset = pydicom.dcmread(io.BytesIO(content))
    edit(dataset)
    buffer = io.BytesIO()
    dataset.save_as(buffer)
    return buffer.getvalue()


@pytest.mark.parametrize("bits", [9, 10, 12, 14, 16])
def test_bits_stored_gives_the_white_level(load, bits):
    # So dark that the data alone would suggest fewer bits.
    expected = RGB if bits == 16 else RGB // 5
    samples = np.round(expected * ((2**bits - 1) / 255)).astype(np.uint16)
    assert_array_equal(load(encode_dicom(samples, bits)).rgb, expected)


def test_uncompressed_layouts(load):
    assert_array_equal(load(encode_dicom(RGB_12_BIT, bits=16)).rgb, RGB)
    assert_allclose(load(encode_dicom(YBR, photometric="YBR_FULL")).rgb, RGB, atol=2)
    planes = np.moveaxis(RGB, 2, 0).tobytes()
    assert_array_equal(load(encode_dicom(RGB, PlanarConfiguration=1, PixelData=planes)).rgb, RGB)
    green = RGB[..., 1]
    assert_array_equal(load(encode_dicom(~green, photometric="MONOCHROME1")).rgb[..., 0], green)


def test_lossless_compression(load):
    for content in [
        encode_dicom(RGB, frame=LOSSLESS_JPEG, syntax=uid.JPEGLosslessSV1),
        encode_dicom(RGB, frame=imagecodecs.jpegls_encode(RGB), syntax=uid.JPEGLSLossless),
        encode_dicom(
            RGB_12_BIT,
            bits=12,
            frame=imagecodecs.jpeg2k_encode(RGB_12_BIT, reversible=True, codecformat="j2k"),
            syntax=uid.JPEG2000Lossless,
            PhotometricInterpretation="YBR_RCT",
        ),
        encode_dicom(RGB, syntax=uid.DeflatedExplicitVRLittleEndian),
        rewrite_dicom(
            encode_dicom(RGB), lambda d: d.compress(uid.RLELossless, encoding_plugin="pydicom")
        ),
    ]:
        assert_array_equal(load(content).rgb, RGB)


@pytest.mark.parametrize(
    ("frame", "elements"),
    [
        (JPEG, {}),
        (JPEG, {"PlanarConfiguration": 1}),
        (JPEG, {"PhotometricInterpretation": "RGB"}),
        (JPEG.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1), {}),
    ],
    ids=["plain", "planar tag", "RGB tag", "padded header"],
)
def test_baseline_jpeg(load, frame, elements):
    elements = {"PhotometricInterpretation": "YBR_FULL_422"} | elements
    image = load(encode_dicom(RGB, frame=frame, syntax=uid.JPEGBaseline8Bit, **elements))
    assert_array_equal(image.rgb, np.asarray(Image.open(io.BytesIO(JPEG))))


def test_jpeg_of_rgb_components_with_no_color_marker(load):
    jpeg = encode_image(
        Image.frombytes("YCbCr", (170, 150), RGB.tobytes()), "JPEG", quality=100, subsampling=0
    )
    frame = jpeg[:2] + jpeg[jpeg.index(b"\xff\xdb") :]
    assert_allclose(
        load(encode_dicom(RGB, frame=frame, syntax=uid.JPEGBaseline8Bit)).rgb, RGB, atol=2
    )


def test_12_bit_lossy_jpeg(load):
    frame = imagecodecs.jpeg8_encode(RGB_12_BIT, level=100, bitspersample=12, subsampling="444")
    content = encode_dicom(RGB_12_BIT, 12, "YBR_FULL", frame, uid.JPEGExtended12Bit)
    assert_allclose(load(content).rgb, RGB, atol=1)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian])
def test_files_without_a_preamble_or_file_meta(load, syntax):
    content = encode_dicom(RGB, syntax=syntax)
    file_meta_length = 12 + int.from_bytes(content[140:144], "little")
    for offset in 128, 132, 132 + file_meta_length:
        assert_array_equal(load(content[offset:]).rgb, RGB)


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({}, (None, None, None)),
        ({"PixelSpacing": [0.009, 0.004], "ImageLaterality": "R"}, (6, 2.25, "OD")),
        ({"PixelAspectRatio": [4, 5], "Laterality": "L"}, (None, 0.8, "OS")),
        ({"PixelSpacing": [1, 1], "ImageLaterality": "B"}, (None, None, None)),
        ({"PixelSpacing": [0, 0], "ImageLaterality": ""}, (None, None, None)),
        ({"PixelSpacing": None}, (None, None, None)),
    ],
)
def test_scale_aspect_and_laterality(load, elements, expected):
    image = load(encode_dicom(RGB, **elements))
    assert (image.um_per_px, image.pixel_aspect, image.laterality) == pytest.approx(expected)


def test_damage_is_reported_without_the_patient(load):
    for content in [
        *(encode_dicom(RGB)[:length] for length in (140, 380, 5000)),
        encode_dicom(RGB, frame=JPEG[:2000] + b"\xff\xd9", syntax=uid.JPEGBaseline8Bit),
        encode_dicom(RGB, frame=LOSSLESS_JPEG[:9000], syntax=uid.JPEGLosslessSV1),
        encode_dicom(RGB, frame=LOSSLESS_JPEG[:9000] + b"\xff\xd9", syntax=uid.JPEGLosslessSV1),
        encode_dicom(RGB[:100], frame=JPEG, syntax=uid.JPEGBaseline8Bit),
    ]:
        with warnings.catch_warnings(record=True) as caught, pytest.raises(DrusenError) as error:
            load(content)
        assert "a.dcm: the DICOM file is truncated or corrupt" in str(error.value)
        assert "Secret" not in repr([error.value, *map(str, caught)])


def test_other_objects_are_refused_with_the_cause(load):
    with pytest.raises(DrusenError, match="holds 2 frames"):
        load(encode_dicom(np.stack([RGB, RGB])))
    with pytest.raises(DrusenError, match="OCT scan, not a fundus photograph"):
        load(encode_dicom(RGB, Modality="OPT"))
    with pytest.raises(DrusenError, match=r"MPEG2.* is not supported"):
        load(encode_dicom(RGB, frame=JPEG, syntax=uid.MPEG2MPML))
