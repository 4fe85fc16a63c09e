"""The stored form of records, masks and probability maps."""

import json
import struct
import zlib
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np

from drusen.io.files import hash_bytes
from drusen.study.metadata import ImageMetadata
from drusen.study.record import ImageRecord, Review, Segmentation, UndoState

# The columns of the `images` table. `state` holds the record's other fields as JSON.
RECORD_COLUMNS = ("version", "location", "label", "content_hash", "metadata", "result", "state")
_STATE_FIELDS = [
    item.name
    for item in fields(ImageRecord)
    if item.name not in (*RECORD_COLUMNS, "id", "unsaved_blobs", "unsaved_lesions")
]
_SHAPE = struct.Struct("<II")


def encode_record(record: ImageRecord) -> tuple[Any, ...]:
    """The values of `RECORD_COLUMNS`."""
    state = {name: value for name in _STATE_FIELDS if (value := getattr(record, name))}
    return (
        record.version,
        encode_text(record.location),
        encode_text(record.label),
        record.content_hash,
        json.dumps(record.metadata.to_dict()),
        json.dumps(record.result),
        json.dumps(state, default=asdict),
    )


def decode_record(image_id: int, *columns: Any) -> ImageRecord:
    """The inverse of `encode_record`."""
    version, location, label, content_hash, metadata, result, state_json = columns
    state = json.loads(state_json)
    for name in state.keys() & {"model", "correction"}:
        state[name] = Segmentation(**state[name])
    for name in state.keys() & {"undo_stack", "redo_stack"}:
        state[name] = tuple(map(_decode_undo_state, state[name]))
    state["review"] = Review(**state["review"])
    state["former_locations"] = tuple(state.get("former_locations", ()))
    return ImageRecord(
        id=image_id,
        version=version,
        location=decode_text(location),
        label=decode_text(label),
        content_hash=content_hash,
        metadata=ImageMetadata.from_dict(json.loads(metadata)),
        result=json.loads(result),
        **state,
    )


def encode_text(text: str) -> str | bytes:
    """A path for SQLite, which refuses text with the surrogates of a name that is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
    return text


def decode_text(value: str | bytes) -> str:
    """The inverse of `encode_text`."""
    return value if isinstance(value, str) else value.decode(errors="surrogatepass")


def attach_blobs(
    record: ImageRecord, **contents: bytes | None
) -> tuple[ImageRecord, dict[str, Any]]:
    """`record` with `contents` among its unsaved blobs, and each keyword's digest."""
    blobs = dict(record.unsaved_blobs)
    digests: dict[str, Any] = dict.fromkeys(contents)
    for name, content in contents.items():
        if content is not None:
            digests[name] = hash_bytes(content)[:32]
            blobs[digests[name]] = zlib.compress(content, 1)
    return replace(record, unsaved_blobs=blobs), digests


def encode_json(content: dict[str, Any]) -> bytes:
    """A blob of plain values."""
    return json.dumps(content, sort_keys=True).encode()


def encode_mask(mask: np.ndarray) -> bytes:
    """The height and width, then one bit for each pixel."""
    return _SHAPE.pack(*mask.shape) + np.packbits(mask).tobytes()


def decode_mask(content: bytes) -> np.ndarray:
    """The inverse of `encode_mask`."""
    height, width = _SHAPE.unpack_from(content)
    bits = np.frombuffer(content, np.uint8, offset=_SHAPE.size)
    return np.unpackbits(bits, count=height * width).reshape(height, width).view(bool)


def encode_probability(levels: np.ndarray) -> bytes:
    """The height and width, then one byte for each pixel of a uint8 map."""
    return _SHAPE.pack(*levels.shape) + levels.tobytes()


def decode_probability(content: bytes) -> np.ndarray:
    """The inverse of `encode_probability`."""
    levels = np.frombuffer(content, np.uint8, offset=_SHAPE.size)
    return levels.reshape(_SHAPE.unpack_from(content)).copy()


def _decode_undo_state(state: dict[str, Any]) -> UndoState:
    return UndoState(
        Segmentation(**state["correction"]) if state["correction"] else None,
        (state["fovea"][0], state["fovea"][1]) if state["fovea"] else None,
        (state["disc"][0], state["disc"][1]) if state["disc"] else None,
        state["landmarks_verified"],
    )
