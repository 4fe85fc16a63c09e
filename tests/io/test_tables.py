import codecs
import datetime
import math

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drusen.errors import DrusenError
from drusen.io.tables import parse_boolean, read_table, write_csv
from tests.io.encoders import write_file

COLUMNS = ["patient", "eye", "visit", "um_per_px", "fovea_x_px", "disc_y_px", "mask", "drusen"]
TEXT = "image,patient,µm_per_px\r\nMüller.jpg,007,5.4\r\n"
EXPECTED = {"image": "Müller.jpg", "patient": "007", "um_per_px": "5.4"}


@pytest.fixture
def read(tmp_path):
    def read_rows(content):
        content = content.encode() if isinstance(content, str) else content
        return list(read_table(write_file(tmp_path / "m.csv", content), COLUMNS).values())

    return read_rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("image_header", ["image", "File name"])
@pytest.mark.parametrize("title", ["", "sep=;\n", "Photo\n\n"])
def test_text_as_excel_saves_it(read, encoding, delimiter, image_header, title):
    text = title + TEXT.replace("image", image_header).replace(",", delimiter)
    assert read(text.encode(encoding)) == [EXPECTED]


@pytest.mark.parametrize(("name", "encoding"), [("Иванов", "cp1251"), ("王小明", "gbk")])
def test_other_code_pages_are_refused(read, name, encoding):
    with pytest.raises(DrusenError, match=r"unknown text encoding.*CSV UTF-8"):
        read(f"image,patient\na.png,{name}".encode(encoding))


def test_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on this study"])
    sheet = workbook.create_sheet()
    sheet.append(["Cohort A"])
    sheet.append(["Image", "Patient ID", "µm/px", "Visit", "Drusen"])
    sheet.append(["Müller.jpg", 7, 5.4, datetime.date(2026, 3, 1), True])
    sheet.append([])
    sheet.append(["b.jpg", 123456789012.0, None, 2, "N", "a note"])
    sheet["B3"].number_format = "000"
    workbook.save(tmp_path / "m.xlsx")
    table = read_table(tmp_path / "m.xlsx", COLUMNS)
    assert table[3] == EXPECTED | {"visit": "2026-03-01", "drusen": "True", "column_6": ""}
    assert list(table[5].values()) == ["b.jpg", "123456789012", "", "2", "N", "a note"]
    assert table.headers["patient"] == "Patient ID"


@pytest.mark.parametrize(
    ("column", "headers"),
    [
        ("patient", "PATIENT|patient_id|Patient ID|PatientID|Patient #|subject|MRN"),
        ("patient", "Subject No.|anon_patient_id|Patienten-Nr.|USUBJID"),
        ("eye", "Laterality|Eye|side|OD/OS|image_laterality"),
        ("um_per_px", "µm_per_px|μm per px|um/pixel|Microns per pixel|Scale (µm/px)"),
        ("fovea_x_px", "fovea_x|Fovea X (px)|FoveaX|x_fovea"),
        ("disc_y_px", "disc_y|optic_disk_y|Disc centre Y"),
    ],
)
def test_header_aliases(read, column, headers):
    for header in headers.split("|"):
        assert read(f"image,{header}\na.png,1") == [{"image": "a.png", column: "1"}]


def test_a_cell_that_says_image_is_not_the_header(read):
    assert read("file,kind\na.png,image") == [{"image": "a.png", "kind": "image"}]


def test_other_columns_keep_their_headers(read):
    headers = [
        "image",
        "patient",
        "Patient ID",
        "Patient age",
        "fovea_x_mm",
        "drusen_score",
        "case",
    ]
    assert list(read(",".join(headers) + "\na.png")[0]) == headers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("scan,eye\na.png,OD", "no column named image"),
        ("", "no column named image"),
        ("image,patient_id,subject\na,1,2", "'patient_id' and 'subject' both mean patient"),
        ("image,note,note\na,1,2", "2 columns named note"),
        ("image,um_per_px\na,5,4", "line 2: more cells than columns"),
        (b"\xd0\xcf\x11\xe0", r"\.xls or password-protected"),
        (b"PK\x03\x04", r"not an \.xlsx workbook"),
    ],
)
def test_ambiguous_tables_are_refused(read, content, message):
    with pytest.raises(DrusenError, match=message):
        read(content)


def test_booleans():
    for expected, texts in {True: "1 1,0 Y yes TRUE", False: "0 0.0 n No", None: "NA -"}.items():
        assert {parse_boolean(text, "drusen") for text in texts.split()} == {expected}
    with pytest.raises(DrusenError, match=r"drusen must be .* got '10'"):
        parse_boolean("10", "drusen")


@pytest.mark.parametrize(("name", "bom"), [("Muller", b""), ("Müller", codecs.BOM_UTF8)])
def test_written_tables_are_safe_and_legible_in_excel(tmp_path, name, bom):
    rows = [{"area": math.nan, "image": "=1+1.jpg"}, {"image": name, "area": 1 / 3}]
    write_csv(tmp_path / "a.csv", rows, ["image"])
    expected = f"image,area\r\n'=1+1.jpg,\r\n{name},0.333333\r\n"
    assert (tmp_path / "a.csv").read_bytes() == bom + expected.encode()


@given(st.text('ab1=+-@,;"\n µé王', min_size=1).map(str.strip).filter(bool))
def test_text_survives_a_round_trip(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    write_csv(path, [{"image": text, "note": text}])
    assert list(read_table(path).values()) == [{"image": text, "note": text}]
