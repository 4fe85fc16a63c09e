"""Single-frame DICOM: the pixels, their spacing and the laterality.

No other element is parsed, so no message or warning can quote a patient's name or ID.
pydicom reads the container. Compressed frames go to our own decoders, never to its plugins:
GDCM aborts the process on a malformed JPEG header.
"""

import io
import math
import sys
from typing import Any

import numpy as np
from PIL import Image

from drusen.errors import DrusenError, require
from drusen.io.jpeg import decode_jpeg, read_jpeg_size
from drusen.io.raster import Raster, check_size

# pydicom imports GDCM if it is installed. GDCM imports Python 2's module `dl`, and fails when
# that finds a directory of this name in the working directory.
_hides_dl = sys.modules.setdefault("dl", None) is None  # type: ignore[arg-type]
try:
    import pydicom
    from pydicom import uid
    from pydicom.encaps import get_frame
    from pydicom.filereader import read_partial
    from pydicom.pixels import apply_color_lut, convert_color_space
finally:
    if _hides_dl:
        del sys.modules["dl"]

_MODALITY_TAG = 0x00080060
_LATERALITIES = {"R": "OD", "L": "OS"}
_LOSSY_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
_CORRUPT_MESSAGE = "the DICOM file is truncated or corrupt"


def describe_other_object(head: bytes) -> str | None:
    """The kind of a DICOM object that is no fundus photograph, from the start of its file.

    Returns None for an object that may be one, and for an unreadable header, so that decoding
    reports the fault.
    """
    try:
        dataset = read_partial(_open_stream(head), lambda tag, *_: tag > _MODALITY_TAG, force=True)
        return _describe_other_object(dataset)
    except Exception:  # A corrupt file can raise almost anything.
        return None


def read_dicom_size(data: bytes) -> tuple[int, int]:
    """The width and height, from the header."""
    try:
        header = pydicom.dcmread(_open_stream(data), stop_before_pixels=True, force=True)
        return int(header.Columns), int(header.Rows)
    except Exception:
        raise DrusenError(f"{_CORRUPT_MESSAGE}, or holds no image") from None


def decode_dicom(data: bytes) -> Raster:
    """Decode to grey or RGB, at the file's own bit depth."""
    try:
        dataset = pydicom.dcmread(_open_stream(data), force=True)
        kind = _describe_other_object(dataset)
        require(not kind, f"the file is a {kind}, not a fundus photograph")
        require("PixelData" in dataset, f"{_CORRUPT_MESSAGE}, or holds no image")
        frame_count = int(dataset.get("NumberOfFrames") or 1)
        require(frame_count == 1, f"the DICOM file holds {frame_count} frames, not one image")
        check_size(dataset.Columns, dataset.Rows)
        pixels, bit_depth = _apply_photometric(_decode_frame(dataset), dataset)
        spacing = _get_positive_pair(dataset, "PixelSpacing")
        if spacing == (1, 1):  # Converters write this placeholder where they know no scale.
            spacing = None
        aspect = spacing or _get_positive_pair(dataset, "PixelAspectRatio")
        laterality = dataset.get("ImageLaterality") or dataset.get("Laterality") or ""
        return Raster(
            pixels,
            bit_depth=bit_depth,
            icc_profile=dataset.get("ICCProfile"),
            pixel_aspect=aspect[0] / aspect[1] if aspect else None,
            um_per_px=1000 * math.sqrt(spacing[0] * spacing[1]) if spacing else None,
            laterality=_LATERALITIES.get(str(laterality).strip().upper()),
        )
    except DrusenError, ImportError:
        raise
    except Exception:  # The library's message may quote the file's content.
        raise DrusenError(_CORRUPT_MESSAGE) from None


def _open_stream(data: bytes) -> io.BytesIO:
    """pydicom accepts a file with both the preamble and the prefix, or with neither."""
    return io.BytesIO(data[4:] if data[:4] == b"DICM" and data[128:132] != b"DICM" else data)


def _describe_other_object(dataset: Any) -> str | None:
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    class_name = sop_class.name if sop_class and sop_class.keyword else ""
    if dataset.get("Modality") in ("OPT", "OCT", "OPTBSV", "OPTENF") or "Tomography" in class_name:
        return "DICOM OCT scan"
    if sop_class == uid.MediaStorageDirectoryStorage:
        return "DICOM directory index"
    if class_name and "Image Storage" not in class_name:
        return f"DICOM {class_name.removesuffix(' Storage')} object"
    return None


def _decode_frame(dataset: Any) -> np.ndarray:
    """Grey, palette indices or RGB."""
    if "TransferSyntaxUID" not in dataset.file_meta:
        is_implicit, _ = dataset.original_encoding
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        )
    syntax = dataset.file_meta.TransferSyntaxUID
    require(syntax.is_transfer_syntax, "the DICOM file's private transfer syntax is not supported")
    if not syntax.is_compressed or syntax == uid.RLELossless:
        dataset.pixel_array_options(decoding_plugin="pydicom" if syntax.is_compressed else "")
        return np.asarray(dataset.pixel_array)
    frame = get_frame(dataset.PixelData, 0, number_of_frames=1)
    if _read_frame_size(frame, syntax) != (dataset.Columns, dataset.Rows):
        raise ValueError("the frame's size differs from the header's")
    return _decode_compressed_frame(frame, dataset)


def _read_frame_size(frame: bytes, syntax: uid.UID) -> tuple[int, int]:
    """The size that the codec will allocate: the size limit has seen only DICOM's header."""
    if syntax in uid.JPEG2000TransferSyntaxes:
        return Image.open(io.BytesIO(frame), formats=["JPEG2000"]).size
    require(
        syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes),
        f"the DICOM transfer syntax {syntax.name!r} is not supported",
    )
    return read_jpeg_size(frame)


def _decode_compressed_frame(frame: bytes, dataset: Any) -> np.ndarray:
    """The stream defines its own layout, whatever `PlanarConfiguration` says."""
    syntax, photometric = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation
    if syntax in _LOSSY_JPEG and dataset.BitsStored <= 8:
        return decode_jpeg(frame, assume_rgb=photometric == "RGB")

    import imagecodecs

    if syntax in uid.JPEG2000TransferSyntaxes:
        pixels = imagecodecs.jpeg2k_decode(frame)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        pixels = imagecodecs.jpegls_decode(frame)
    else:
        # Lossless JPEG has no colour conversion: one space for input and output turns it off.
        space = "RGB" if dataset.SamplesPerPixel == 3 and syntax not in _LOSSY_JPEG else None
        pixels = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
        # This codec reports no damage, but fills the rows that it lacks data for with mid-grey.
        if b"\xff\xd9" not in frame[-16:] or (pixels[-1] == 2 ** (dataset.BitsStored - 1)).all():
            raise ValueError("the frame is truncated")
    if photometric in ("YBR_FULL", "YBR_FULL_422") and syntax not in _LOSSY_JPEG:
        require(pixels.dtype == np.uint8, "lossless YBR DICOM of over 8 bits is not supported")
        pixels = convert_color_space(pixels, "YBR_FULL", "RGB")
    return np.asarray(pixels)


def _apply_photometric(pixels: np.ndarray, dataset: Any) -> tuple[np.ndarray, int | None]:
    """Grey with black at 0, or RGB; and its bit depth."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return apply_color_lut(pixels, dataset), None
    if dataset.PhotometricInterpretation == "MONOCHROME1":
        pixels = 2**dataset.BitsStored - 1 - pixels
    return pixels, dataset.BitsStored


def _get_positive_pair(dataset: Any, keyword: str) -> tuple[float, float] | None:
    """An element's vertical and horizontal values, or None if it is absent or malformed."""
    try:
        vertical, horizontal = map(float, dataset.get(keyword))
    except TypeError, ValueError:
        return None
    is_valid = 0 < vertical < math.inf and 0 < horizontal < math.inf
    return (vertical, horizontal) if is_valid else None
