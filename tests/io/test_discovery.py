import numpy as np
from pydicom import uid

from drusen.io.discovery import OUTPUT_MARKER, find_images, scan_paths
from tests.io.encoders import encode_dicom, write_file

PIXELS = np.zeros((4, 4, 3), np.uint8)
DICOM = encode_dicom(PIXELS)


def test_images_are_found_by_extension_and_dicom_by_content(tmp_path):
    files = dict.fromkeys(["a.JPG", "b/c.png", "d.webp", "e.jp2", "f.jfif", "g.jpe", "h.ima"], b"")
    files |= {"1.2.840.5": DICOM, "IM0001": DICOM, "IM0002": DICOM[132:], "i.dic": DICOM}
    expected = sorted(write_file(tmp_path / name, content) for name, content in files.items())
    for name in "._a.jpg", ".DS_Store", "Thumbs.db", "__MACOSX/a.jpg", "~$manifest.xlsx":
        write_file(tmp_path / name, b"")
    for name in OUTPUT_MARKER, "a.png":
        write_file(tmp_path / "masks" / name, b"")
    result = scan_paths([tmp_path])
    assert result.images == expected
    assert result.format_skipped() == ""


def test_other_files_and_dicom_objects_are_counted(tmp_path):
    files = {
        "a.txt": b"notes",
        "b.TXT": b"notes",
        "c.heic": b"\x02\0\0\0\x10\0\0\0",
        "NOTES": b"notes",
        "dicomdir": DICOM,
        "oct.dcm": encode_dicom(PIXELS, SOPClassUID=uid.OphthalmicTomographyImageStorage),
        "oct_export.dcm": encode_dicom(PIXELS, Modality="OPT"),
        "report.dcm": encode_dicom(PIXELS, SOPClassUID=uid.EncapsulatedPDFStorage),
    }
    paths = [write_file(tmp_path / name, content) for name, content in files.items()]
    result = scan_paths([tmp_path])
    assert not result.images
    for text in "8 files", "2 .txt", "1 .heic", "2 DICOM OCT", "1 DICOM Encapsulated PDF":
        assert text in result.format_skipped()
    # A file that the user names is read, so that its error is reported.
    assert scan_paths(paths).images == paths[:4]


def test_directories_that_link_to_each_other_are_read_once(tmp_path):
    for name, other in ("a", "b"), ("b", "a"):
        write_file(tmp_path / name / "eye.png", b"")
        (tmp_path / name / "other").symlink_to(tmp_path / other)
    assert find_images(tmp_path / "a") == [tmp_path / "a/eye.png", tmp_path / "a/other/eye.png"]
