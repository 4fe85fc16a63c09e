"""Encoders for the files that the readers are tested on."""

import io
import struct

import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom.encaps import encapsulate

# The columns are the primaries in XYZ, adapted to D50.
SRGB = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
ADOBE_RGB = np.array([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]])
PROPHOTO = np.array([[0.7977, 0.1352, 0.0313], [0.2880, 0.7119, 0.0001], [0, 0, 0.8252]])


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def encode_image(pixels, image_format, **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_tiff(*pages, **options):
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        for page in pages:
            writer.write(page, **options)
    return buffer.getvalue()


def encode_jp2(pixels, icc_profile):
    """Pillow writes no profile, so this replaces the colour box, the last in the header box."""
    content = encode_image(pixels, "JPEG2000")
    header_start, color_start, codestream_start = (
        content.index(name) - 4 for name in (b"jp2h", b"colr", b"jp2c")
    )
    color_box = struct.pack(">I4sB2x", 11 + len(icc_profile), b"colr", 2) + icc_profile
    header_box = content[header_start + 4 : color_start] + color_box
    header_length = struct.pack(">I", 4 + len(header_box))
    return content[:header_start] + header_length + header_box + content[codestream_start:]


def encode_dicom(pixels, bits=8, photometric="RGB", frame=None, syntax=None, **elements):
    """`frame` replaces the pixel data with a stream compressed in the transfer syntax `syntax`."""
    dataset = pydicom.Dataset()
    dataset.PatientName = "Secret^Name"
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    dataset.set_pixel_data(pixels, photometric, bits)
    if syntax:
        dataset.file_meta.TransferSyntaxUID = syntax
    if frame:
        dataset.PixelData = encapsulate([bytes(frame)])
    dataset.update(elements)
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def convert_from_srgb(rgb, primaries, gamma):
    """The same colours in another RGB space, from 0 to 1."""
    encoded = rgb / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return (linear @ np.linalg.solve(primaries, SRGB).T).clip(0, 1) ** (1 / gamma)


def build_icc_profile(primaries, gamma):
    """A version 2 matrix profile, built without the library that the reader uses."""

    def encode_xyz(xyz):
        return b"XYZ " + bytes(4) + np.round(np.multiply(xyz, 2**16)).astype(">i4").tobytes()

    tags = {b"wtpt": encode_xyz([0.9642, 1, 0.8249])}
    for channel, primary in zip([b"r", b"g", b"b"], primaries.T, strict=True):
        tags[channel + b"XYZ"] = encode_xyz(primary)
        tags[channel + b"TRC"] = struct.pack(">4s4xIH6x", b"curv", 1, round(256 * gamma))
    offset = 132 + 12 * len(tags)
    index = [struct.pack(">4sII", name, offset + 20 * i, 20) for i, name in enumerate(tags)]
    header = bytearray(128)
    struct.pack_into(">I4xI12s", header, 0, offset + 20 * len(tags), 0x02100000, b"mntrRGB XYZ ")
    header[36:40] = b"acsp"
    header[68:80] = tags[b"wtpt"][8:]
    return b"".join([header, struct.pack(">I", len(tags)), *index, *tags.values()])
