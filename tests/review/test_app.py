"""The review server's routes and guards, called in this process."""

import contextlib
import io
import socket
import zipfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from starlette.testclient import TestClient

from drusen.review.__main__ import main
from drusen.review.app import create_app
from drusen.review.security import MAX_BODY_BYTES
from drusen.study.migration import open_study
from tests.study.helpers import make_study

FORMAT_1_ARCHIVE = Path(__file__).parents[1] / "study/stored/format_1.zip"
TOKEN = "the-token"
ORIGIN = "http://127.0.0.1:8000"
BRUSH = {"kind": "brush", "points": [[120, 60]], "radius": 1, "is_adding": True}


@contextlib.contextmanager
def open_client(directory):
    with open_study(directory) as study:
        app = create_app(study, mock.Mock(error=""), TOKEN)
        with TestClient(app, ORIGIN) as client:
            client.params = {"token": TOKEN}
            yield client


@pytest.fixture
def client(tmp_path, request):
    """Image 1 has a lesion of 4 pixels, and image 2 one of 8."""
    with open_client(make_study(tmp_path, 2, *getattr(request, "param", ()))) as client:
        yield client


def post_edit(client, edit, revision=None, image_id=1, **options):
    if revision is None:
        revision = client.get(f"/api/images/{image_id}").json()["revision"]
    body = {"revision": revision, "reviewer": "A. Reader", "edit": edit}
    return client.post(f"/api/images/{image_id}/edits", json=body, **options)


def get_area(client):
    return client.get("/api/images/1").json()["row"]["area_px"]


def test_every_route_needs_the_token_and_a_loopback_host_and_origin(client):
    for path in "/", "/api/updates/0", "/api/missing", "/api/images/1/picture", "/report/1.jpg":
        assert client.get(path).status_code == 200
        for token in "", "wrong", "é":
            assert client.get(path, params={"token": token}).status_code == 403
        assert client.get(path, headers={"Host": "study.example:8000"}).status_code == 400
    for origin in "http://study.example", "http://127.0.0.1:8001", "null":
        assert post_edit(client, BRUSH, headers={"Origin": origin}).status_code == 403
    assert get_area(client) == 4
    forwarded = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert post_edit(client, BRUSH, headers=forwarded).status_code == 200
    assert get_area(client) == 4 + 5


def test_only_the_report_directory_is_served(client, tmp_path):
    (tmp_path / "private.jpg").write_bytes(b"private")
    (tmp_path / "out/report/link.jpg").symlink_to(tmp_path / "private.jpg")
    for path in (
        "/study.sqlite",
        "/report/%2e%2e/study.sqlite",
        "/report/%2e%2e/%2e%2e/private.jpg",
        f"/report/{tmp_path}/private.jpg",
        "/report/link.jpg",
        "/report/%00.jpg",
        f"/api/images/{10**30}",
    ):
        assert client.get(path).status_code == 404


def test_invalid_and_oversized_edits_change_nothing(client):
    for edit, expected in [
        (BRUSH | {"radius": -1}, "radius"),
        (BRUSH | {"points": []}, "points"),
        (BRUSH | {"points": [[1e30, 0]]}, "points"),
        ({"kind": "paint"}, "kind"),
        ({"kind": "fovea", "point": [900, 900]}, "outside the retina"),
        ({"kind": "undo"}, "no edit to undo"),
    ]:
        response = post_edit(client, edit)
        assert (response.status_code, expected in response.text) == (422, True)
    assert post_edit(client, {"kind": "review", "note": "x" * MAX_BODY_BYTES}).status_code == 413
    chunks = iter([b" " * MAX_BODY_BYTES, b" "])
    assert client.post("/api/images/1/edits", content=chunks).status_code == 413
    assert not client.get("/api/images/1").json()["can_undo"]


def test_edit_on_an_outdated_revision_is_refused_and_the_update_is_listed(client):
    revision = client.get("/api/images/1").json()["revision"]
    sequence = client.get("/api/updates/0").json()["sequence"]
    assert post_edit(client, BRUSH, revision).status_code == 200
    for edit in BRUSH, {"kind": "review", "status": "accepted"}:
        assert post_edit(client, edit, revision).status_code == 409
    updates = client.get(f"/api/updates/{sequence}").json()
    assert [image["id"] for image in updates["images"]] == ["1"]
    assert client.get(f"/api/updates/{updates['sequence']}").json()["images"] == []


def test_threshold_keeps_strokes_and_reset_restores_the_models_mask(client):
    post_edit(client, BRUSH)
    for threshold, expected_area in (0.9, 5), (0.5, 9), (0.3, 9):
        description = post_edit(client, {"kind": "threshold", "threshold": threshold}).json()
        assert (description["threshold"], get_area(client)) == (threshold, expected_area)
    description = post_edit(client, {"kind": "reset"}).json()
    row = description["row"]
    assert (row["area_px"], row["mask_source"], description["threshold"]) == (4, "model", 0.5)
    # A stroke on the background adds nothing, and so is no edit.
    unchanged = post_edit(client, BRUSH | {"points": [[3, 3]]}).json()
    assert unchanged["revision"] == description["revision"]


def test_moved_original_is_named_and_only_the_smart_brush_needs_it(client, tmp_path):
    original = tmp_path / "photos/1.png"
    original.rename(tmp_path / "elsewhere.png")
    assert client.get("/api/missing").json() == {"1": str(original)}
    assert client.get("/api/images/1").json()["missing_path"] == str(original)
    assert client.get("/api/images/1/picture").status_code == 200
    assert str(original) in post_edit(client, BRUSH | {"kind": "smart brush"}).text
    assert post_edit(client, BRUSH).status_code == 200


@pytest.mark.parametrize("client", [["--no-report"]], indirect=True)
def test_picture_is_rendered_for_a_study_without_a_report(client):
    picture = np.asarray(Image.open(io.BytesIO(client.get("/api/images/2/picture").content)))
    assert picture[50, 94].tolist() == pytest.approx([170, 90, 40], abs=3)
    assert client.get("/report/2.jpg").status_code == 404


def test_command_names_a_wrong_directory_and_a_used_port(tmp_path):
    with pytest.raises(SystemExit, match=tmp_path.name):
        main([str(tmp_path), "--no-browser"])
    assert not any(tmp_path.iterdir())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(SystemExit, match=f"cannot listen on port {port}"):
            main([str(tmp_path), "--no-browser", "--port", str(port)])


def test_results_directory_of_format_1_can_be_reviewed(tmp_path):
    with zipfile.ZipFile(FORMAT_1_ARCHIVE) as archive:
        archive.extractall(tmp_path)
    with contextlib.chdir(tmp_path), open_client(tmp_path / "out") as client:
        images = client.get("/api/updates/0").json()["images"]
        measured = [image for image in images if image["row"]["status"] in ("ok", "partial")]
        assert len(measured) >= 3
        for image in measured:
            before = client.get(f"/api/images/{image['id']}").json()
            assert client.get(before["view"]["picture"]).status_code == 200
            left, top, width, height = before["view"]["box"]
            edit = BRUSH | {"points": [[left + width / 2, top + height / 2]], "radius": 60}
            after = post_edit(client, edit, image_id=image["id"]).json()
            assert after["row"]["area_px"] > before["row"]["area_px"]
