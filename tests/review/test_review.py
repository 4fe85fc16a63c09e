"""drusen-review in Chromium, from the first stroke to results.csv."""

import time

import pytest
from playwright.sync_api import expect

from tests.report.browser import get_path_box, open_page, to_screen, wait_for_view
from tests.review.server import set_reviewer, start_server
from tests.study.helpers import (
    DISC,
    FOVEA,
    make_study,
    read_csv,
    read_mask_area,
    run_predict,
)

REVIEWER = "Zoë <b>Reader</b>"


def drag_through(page, *points):
    page.mouse.move(*to_screen(page, *points[0]))
    page.mouse.down()
    for point in points[1:]:
        page.mouse.move(*to_screen(page, *point))
    page.mouse.up()


def open_image(page, name):
    page.get_by_role("option", name=name).click()
    wait_for_view(page, name)


def wait_until_saved(page):
    expect(page.locator("#save-state")).to_have_text("Saved")


def get_mask_area(page):
    wait_until_saved(page)
    return int(page.locator("dt:text('Whole mask') + dd").inner_text().split()[0])


def use_tool(page, key, *points):
    """Press `key`, make the gesture, and return the mask's area afterwards."""
    page.keyboard.press(key)
    if points:
        drag_through(page, *points)
    return get_mask_area(page)


def test_edits_survive_a_kill_and_a_rerun_with_a_new_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directory = make_study(tmp_path, 4)
    with start_server(directory) as (process, url), open_page() as page:
        page.goto(url)
        open_image(page, "3.png")
        assert get_mask_area(page) == 12

        # The first edit waits for the name, and is not lost.
        page.keyboard.press("d")
        drag_through(page, (61, 101))
        page.keyboard.type(f"{REVIEWER}\n")
        assert get_mask_area(page) == 0
        assert page.inner_text("#area") == "0.000"
        assert [use_tool(page, key) for key in "zyz"] == [12, 0, 12]
        assert use_tool(page, "l", (55, 95), (70, 95), (70, 101.2), (55, 101.2)) == 6
        assert 6 < use_tool(page, "s", (61, 102), (61, 100)) < 30
        assert use_tool(page, "u") == 12
        assert use_tool(page, "x", (61, 101)) < 12
        assert use_tool(page, "u") == 12
        page.keyboard.type("......." + ",")
        assert (get_mask_area(page), page.input_value("#threshold")) == (12, "0.8")
        assert use_tool(page, ".") == 0
        assert use_tool(page, "b", (100, 80), (109, 80)) == 10
        assert get_path_box(page, "#outlines") == pytest.approx([99.5, 79.5, 10, 1], abs=0.6)
        assert use_tool(page, "e", (108, 80), (109, 80)) == 8
        use_tool(page, "v", FOVEA, (95, 90))
        use_tool(page, "n", (165, 92))
        page.keyboard.type("pkkt")
        page.keyboard.type("=faint, superior\n")
        page.keyboard.press("a")
        wait_for_view(page, "4.png")
        page.keyboard.press("r")
        wait_for_view(page, "1.png")

        # An edit after the sign-off reopens the eye.
        page.keyboard.press("a")
        wait_for_view(page, "2.png")
        open_image(page, "1.png")
        expect(page.locator("#reopen")).to_be_visible()
        assert use_tool(page, "b", (100, 80)) == 5
        expect(page.locator("#reopen")).to_be_hidden()
        latest = page.locator("#history li").first.inner_text()
        assert all(text in latest for text in ("add with the brush", REVIEWER, "4 → 5", "accepted"))

        process.kill()
        process.wait()
        drag_through(page, (110, 70))
        expect(page.locator("#toast")).to_contain_text("Not saved")

    rows = run_predict("photos", "--checkpoint", "new")
    first, second, third, fourth = (rows[f"photos/{number}.png"] for number in range(1, 5))
    expected = {
        "area_px": "8",
        "mask_source": "reviewer",
        "review_status": "accepted",
        "reviewer": REVIEWER,
        "review_note": "'=faint, superior",
        "pigment": "1",
        "late_amd": "0",
    }
    assert {name: third[name] for name in expected} == expected
    landmarks = [float(third[f"{name}_{axis}_px"]) for name in ("fovea", "disc") for axis in "xy"]
    assert landmarks == pytest.approx([95, 90, 165, 92], abs=0.3)
    assert third["reviewed_at"] and read_mask_area(directory / third["mask"]) == 8
    assert (fourth["review_status"], fourth["grid_area_mm2"]) == ("rejected", "")
    assert (first["review_status"], first["area_px"]) == ("unreviewed", "5")
    assert (second["model_id"], float(second["disc_x_px"])) == ("new", DISC[0])
    (training_row,) = read_csv(directory / "training_manifest.csv")
    assert (directory / training_row["image"]).samefile("photos/3.png")

    with open_page() as page:
        page.goto((directory / "index.html").as_uri())
        open_image(page, "3.png")
        assert get_path_box(page, "#outlines") == pytest.approx([99.5, 79.5, 8, 1], abs=0.6)
        assert f"accepted by {REVIEWER}" in page.inner_text("#facts")
        assert page.locator("#tools").is_hidden() and not page.locator("#sign-off").count()


def test_second_tab_loses_nothing_and_the_tables_follow(tmp_path):
    directory = make_study(tmp_path, 1)
    with start_server(directory) as (process, url), open_page() as page:
        set_reviewer(page, "A. Reader")
        stale_page = page.context.new_page()
        stale_page.route("**/api/updates/**", lambda route: route.abort())
        for tab in stale_page, page:
            tab.goto(url)
            wait_for_view(tab)
        assert use_tool(page, "b", (100, 80)) == 5

        stale_page.keyboard.press("a")
        expect(stale_page.locator("#toast")).to_contain_text("changed elsewhere")
        stale_page.unroute("**/api/updates/**")
        assert get_mask_area(stale_page) == 5
        assert use_tool(stale_page, "b", (110, 80)) == 6
        expect(page.locator("dt:text('Whole mask') + dd")).to_contain_text("6 px")

        deadline = time.monotonic() + 60
        while read_csv(directory / "results.csv")[0]["area_px"] != "6":
            assert time.monotonic() < deadline
            time.sleep(0.1)

        page.keyboard.press("a")
        wait_until_saved(page)
        process.terminate()
        assert process.wait(60) == 0
    assert read_csv(directory / "results.csv")[0]["review_status"] == "accepted"
