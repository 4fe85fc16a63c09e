"""Strict decoding of 8-bit JPEG: damage that other decoders conceal is an error."""

import itertools
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import simplejpeg

from drusen.io.raster import check_size

_SOF_SEQUENTIAL = (0xC0, 0xC1)
_SOF_PROGRESSIVE = (0xC2, 0xCA)
_SOF_ANY = (*_SOF_SEQUENTIAL, *_SOF_PROGRESSIVE, 0xC3, 0xC9, 0xCB, 0xF7)
_DHT, _EOI, _SOS, _APP0, _APP14 = 0xC4, 0xD9, 0xDA, 0xE0, 0xEE
# Any marker but a restart marker or the start of the image.
_MARKER = re.compile(rb"\xff[^\x00\xd0-\xd8\xff]")
_ADOBE_RGB_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
_ZEROED_SECTOR = bytes(128)
# libjpeg reads up to this many bytes ahead, and does not report them as extraneous.
_READ_AHEAD_BYTES = 8


class _Segment(NamedTuple):
    marker: int
    payload: bytes
    scan_data: bytes  # The entropy-coded data after a start-of-scan segment.


def decode_jpeg(data: bytes, assume_rgb: bool = False) -> np.ndarray:
    """Decode to grey (H, W), RGB or CMYK.

    Args:
        data: A JPEG stream.
        assume_rgb: The components are R, G and B, unless the stream itself implies YCbCr.

    Raises:
        ValueError: The stream is truncated or corrupt.
    """
    segments = list(_split_segments(data))
    _check_zeroed_sectors(segments)
    _check_progression(segments)
    data = _join_segments(segments)
    height, width, color_space, subsampling = simplejpeg.decode_jpeg_header(data)
    check_size(width, height)
    has_color_marker = any(segment.marker in (_APP0, _APP14) for segment in segments)
    if assume_rgb and subsampling == "444" and not has_color_marker:
        data = data[:2] + _ADOBE_RGB_SEGMENT + data[2:]
    output_space = {"Gray": "GRAY", "CMYK": "CMYK", "YCCK": "CMYK"}.get(color_space, "RGB")
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(data, output_space, strict=True)
    except ValueError as error:
        if not _is_trailing_padding(str(error), segments[-1].scan_data):
            raise
        pixels = simplejpeg.decode_jpeg(data, output_space, strict=False)
    if output_space == "CMYK":
        return ~pixels  # JPEG stores inks inverted.
    return pixels[..., 0] if output_space == "GRAY" else pixels


def read_jpeg_size(data: bytes) -> tuple[int, int]:
    """The width and height of a JPEG stream of any process, or of a JPEG-LS stream."""
    frame_header = next(s.payload for s in _split_segments(data) if s.marker in _SOF_ANY)
    height, width = struct.unpack(">HH", frame_header[1:5])
    return width, height


def _split_segments(data: bytes) -> Iterator[_Segment]:
    """The segments between the start and end markers, without any padding between them."""
    match = _MARKER.search(data, 2)
    while match and (marker := match[0][1]) != _EOI:
        start = match.end()
        end = start + max(int.from_bytes(data[start : start + 2]), 2)
        match = _MARKER.search(data, end)
        scan_data = data[end : match.start()] if match and marker == _SOS else b""
        yield _Segment(marker, data[start + 2 : end], scan_data)
    if not match:
        raise ValueError("no end-of-image marker")


def _join_segments(segments: list[_Segment]) -> bytes:
    """Rebuild the stream without the harmless header faults at which strict decoding stops."""
    is_sequential = any(segment.marker in _SOF_SEQUENTIAL for segment in segments)
    parts = [b"\xff\xd8"]
    for marker, payload, scan_data in segments:
        if marker == _SOS and is_sequential:  # Some cameras leave the spectral range at zero.
            payload = payload[:-3] + b"\x00\x3f\x00"
        elif marker == _APP0 and payload.startswith(b"JFIF\0"):  # Any revision decodes as 1.x.
            payload = b"JFIF\0\x01" + payload[6:]
        elif _APP0 < marker <= 0xEF and marker != _APP14:  # Metadata, which Pillow has read.
            continue
        parts += [struct.pack(">BBH", 0xFF, marker, len(payload) + 2), payload, scan_data]
    return b"".join([*parts, b"\xff\xd9"])


def _check_zeroed_sectors(segments: list[_Segment]) -> None:
    """Raise for a run of zero bytes, which libjpeg often decodes to stripes without a warning.

    Such a run is valid only where the all-zero Huffman code of each AC table means "end of
    block", as optimised tables make it for a flat background.
    """
    zero_code_symbols: dict[int, int] = {}
    for marker, payload, scan_data in segments:
        if marker == _DHT:
            while len(payload) > 17:
                zero_code_symbols[payload[0]] = payload[17]
                payload = payload[17 + sum(payload[1:17]) :]
        elif marker == _SOS and _ZEROED_SECTOR in scan_data.rstrip(b"\0"):
            has_ac_coefficients = payload[-2] > 0
            ac_tables = [0x10 | selector & 0x0F for selector in payload[2:-3:2]]
            if has_ac_coefficients and any(zero_code_symbols.get(table) for table in ac_tables):
                raise ValueError("a sector of the compressed data is zeroed")


def _check_progression(segments: list[_Segment]) -> None:
    """Raise if a progressive stream ends between two scans, which decodes to a blurred image."""
    incomplete: set[tuple[int, int]] = set()  # Pairs of a component's ID and a coefficient.
    for marker, payload, _ in segments:
        if marker in _SOF_PROGRESSIVE:
            incomplete = set(itertools.product(payload[6::3], range(64)))
        elif marker == _SOS and incomplete:
            first, last, bit_positions = payload[-3:]
            if bit_positions & 0x0F == 0:
                incomplete -= set(itertools.product(payload[1:-3:2], range(first, last + 1)))
    if incomplete:
        raise ValueError("progressive scans are missing")


def _is_trailing_padding(warning: str, scan_data: bytes) -> bool:
    """Whether the decoder's warning is only about zero bytes between the last block and the end."""
    match = re.search(r"(\d+) extraneous bytes before marker 0xd9", warning)
    zero_count = len(scan_data) - len(scan_data.rstrip(b"\0"))
    return bool(match and 0 <= zero_count - int(match[1]) <= _READ_AHEAD_BYTES)
