"""index.html, opened from disk in Chromium."""

import io
import xml.etree.ElementTree as ElementTree

import cv2
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from drusen.preprocessing.field_of_view import FieldOfView
from drusen.report.page import write_change_view, write_index, write_view
from tests.report.browser import (
    get_listed_names,
    get_path_box,
    get_view_box,
    open_page,
    to_screen,
    wait_for_view,
)

SIZE = 400
PATIENT = "SITE-04-PARTICIPANT-00012"
DIRECTORY = "exports/2026/reading centre/macula-centred colour fundus images"
STAGES = "none", "ageing", "early", "intermediate"
FAINT_DRUSE = 120, 260


def make_disc_mask(x, y, radius, size=SIZE):
    return cv2.circle(np.zeros((size, size), np.uint8), (x, y), radius, 1, -1).astype(bool)


def make_row(index):
    return {
        "image": f"/data/{'ab'[index % 2]}/{DIRECTORY}/eye{index}.png",
        "patient": f"{PATIENT}{index // 3}",
        "visit": f"202{index % 3}-03",
        "status": "partial" if index == 4 else "ok",
        "message": "the disc was not found" if index == 4 else "",
        "eye": "OS" if index // 3 else "OD",
        "fovea_x_px": 200.0,
        "fovea_y_px": 190.0,
        "um_per_px": 30.0,
        "pixel_aspect": 1.44 if index == 5 else 1.0,
        "grid_area_mm2": np.float32([0.25, 0.5, 1.5, 0, 0.125, 4][index]),
        "grid_count": np.int64(index),
        "grid_seen_fraction": 1.0,
        "inner_nasal_area_mm2": 0.111,
        "inner_temporal_area_mm2": 0.222,
        "drusen_score": float("nan"),
        "drusen_stage_min": STAGES[index % 4],
        "review_status": "accepted" if index == 1 else "unreviewed",
        "date_of_birth": "1950-02-17",
    }


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """Six images of two patients. The first three are visits of one eye."""
    directory = tmp_path_factory.mktemp("report")
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    fov = FieldOfView(200 + 190 * np.c_[np.cos(angles), np.sin(angles)], 380.0, (SIZE, SIZE))
    rgb = np.full((SIZE, SIZE, 3), (150, 80, 40), np.uint8)
    rgb[make_disc_mask(*FAINT_DRUSE, 5)] += 8
    rgb[:40, :40] = 255
    entries = []
    for index in range(6):
        mask = make_disc_mask(150, 100, 10 + index)
        paths = write_view(directory, f"eye #{index}%", rgb, fov, mask)
        entries.append((make_row(index), paths["view"], index + 1))

    # At half the baseline's resolution, and brighter.
    aligned = np.full((190, 190, 3), (220, 150, 90), np.uint8)
    masks = [make_disc_mask(*circle, size=190) for circle in [(95, 95, 90), (60, 40, 5), (9, 9, 0)]]
    pair = {"baseline_image": make_row(0)["image"], "status": "ok", "days_from_baseline": 100}
    registered = pair | {
        "image": make_row(1)["image"],
        "view": write_change_view(directory, "pair", fov, aligned, *masks)["view"],
        "baseline_area_mm2": 0.25,
        "area_change_mm2": 0.25,
        "new_area_mm2": 0.3,
        "regressed_area_mm2": 0.05,
        "exceeds_repeatability": 1,
        "common_grid_fraction": 1.0,
    }
    unregistered = pair | {
        "image": make_row(2)["image"],
        "status": "unregistered",
        "message": "too few vessels match",
        "days_from_baseline": 400,
        "view": None,
    }
    write_index(directory, entries, [registered, unregistered])
    assert "1950-02-17" not in (directory / "index.html").read_text("utf-8")
    return (directory / "index.html").as_uri()


@pytest.fixture
def page(report_url):
    with open_page() as page:
        page.goto(report_url)
        wait_for_view(page)
        yield page


def get_selected_index(page):
    """The index of the image in the viewer, which must be the list's selection too."""
    name = page.inner_text("#name")
    assert page.inner_text("#list [aria-selected=true] .name") == name
    return int(name.removesuffix(".png")[-1])


def read_screen_colours(page, *points):
    screenshot = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    return [np.array(screenshot.getpixel(to_screen(page, *point))) for point in points]


def test_overlays_and_figures_match_the_row(page):
    assert get_path_box(page, "#outlines") == pytest.approx([139.5, 89.5, 21, 21], abs=1)
    assert page.locator("#stage, #area, #count").all_inner_texts() == ["none", "0.250", "0"]
    for index, (grid_width, grid_height), nasal_sign in (0, (200, 200), 1), (5, (240, 166.7), -1):
        page.get_by_role("option", name=f"eye{index}.png").click()
        wait_for_view(page)
        scale = to_screen(page, 1, 0)[0] - to_screen(page, 0, 0)[0]
        grid = page.locator("#grid circle").last.evaluate("grid => grid.getBoundingClientRect()")
        assert grid["width"] / scale == pytest.approx(grid_width, rel=0.02)
        assert grid["height"] / scale == pytest.approx(grid_height, rel=0.02)
        nasal = page.locator("[data-subfield=inner_nasal]")
        assert nasal.text_content() == "0.111"
        assert np.sign(float(nasal.get_attribute("x"))) == nasal_sign


def test_renderings_enhance_a_faint_druse_and_hide_the_background(page):
    contrasts = []
    for key in "123":
        page.keyboard.press(key)
        druse, retina, corner = read_screen_colours(page, FAINT_DRUSE, (280, 280), (25, 25))
        contrasts.append(druse[1] - retina[1])
        assert corner.max() < 5
    assert contrasts[0] == pytest.approx(8, abs=2)
    assert min(contrasts[1:]) > 2 * contrasts[0]
    assert np.ptp(retina) == 0


def test_reload_back_and_bookmark_restore_the_state(page):
    page.select_option("#sort", "grid_area_mm2")
    page.select_option("#filter-status", "ok")
    page.fill("#search", "png")
    page.get_by_role("option", name="eye1.png").click()
    page.keyboard.press("g")
    page.keyboard.press("3")
    names = get_listed_names(page)
    assert [name[-5] for name in names] == list("52103")
    bookmark = page.url

    def check_state():
        wait_for_view(page)
        assert (get_selected_index(page), get_listed_names(page)) == (1, names)
        assert page.input_value("#search") == "png"
        assert page.input_value("#filter-status") == "ok"
        assert page.locator("#display [aria-pressed=true]").all_inner_texts() == [
            "Red-free",
            "Outlines",
        ]
        assert page.locator("#grid").is_hidden()

    page.reload()
    check_state()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("o")
    page.go_back()
    check_state()
    page.goto("about:blank")
    page.go_back()
    check_state()
    page.goto("about:blank")
    page.goto(bookmark)
    check_state()


def test_names_are_legible_and_the_image_is_large_on_small_screens(page):
    is_legible = """(element, length) => {
        const text = (element.querySelector("bdi") ?? element).firstChild;
        const range = new Range();
        range.setStart(text, Math.max(text.length - length, 0));
        range.setEnd(text, text.length);
        const inner = range.getBoundingClientRect();
        return [element, element.closest("section")].every((container) => {
            const outer = container.getBoundingClientRect();
            return inner.left >= outer.left - 1 && inner.right <= outer.right + 1;
        });
    }"""
    for width, height in (1280, 720), (1024, 768):
        page.set_viewport_size({"width": width, "height": height})
        row = page.get_by_role("option", name="eye3.png")
        assert row.locator(".name").evaluate(is_legible, 16)
        assert row.locator(".patient").evaluate(is_legible, 16)
        assert row.locator(".badge").evaluate(is_legible, 99)
        assert page.locator("#name .tail").evaluate(is_legible, 16)
        assert page.locator("#badges .patient").evaluate(is_legible, 99)
        frame = page.locator("#frame").bounding_box()
        assert min(frame["width"], frame["height"]) > 0.75 * height
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_selection_follows_the_sorted_and_filtered_list(page):
    page.focus("#sort")
    page.select_option("#sort", "grid_area_mm2")
    assert get_selected_index(page) == 5
    page.keyboard.press("ArrowDown")
    assert (get_selected_index(page), page.input_value("#sort")) == (2, "grid_area_mm2")

    page.fill("#search", f"{PATIENT}1")
    assert get_selected_index(page) == 5
    page.keyboard.press("ArrowDown")
    assert get_selected_index(page) == 4
    badges = page.locator("#badges > *").all_inner_texts()
    assert badges == [f"{PATIENT}1", "OS", "2021-03", "partial"]
    expect(page.get_by_text("the disc was not found")).to_be_in_viewport()

    page.fill("#search", "no such name")
    expect(page.locator("#notice")).to_have_text("No image matches.")
    assert (page.inner_text("#name"), page.inner_text("#area")) == ("", "–")


def test_zoom_is_proportional_to_wheel_distance_and_keeps_its_anchor(page):
    anchor = to_screen(page, 150, 170)
    page.mouse.move(*anchor)
    log_factors = []
    for delta in -200, -10:
        previous_box = page.get_attribute("#overlay", "viewBox")
        page.mouse.wheel(0, delta)
        expect(page.locator("#overlay")).not_to_have_attribute("viewBox", previous_box)
        log_factors.append(np.log(float(previous_box.split()[2]) / get_view_box(page)[2]))
    assert log_factors[0] / log_factors[1] == pytest.approx(20)
    assert to_screen(page, 150, 170) == pytest.approx(anchor, abs=1)


def test_touch_swipe_scrolls_the_page_and_pinch_zooms(report_url):
    with open_page(600, 800, has_touch=True) as page:
        page.goto(report_url)
        wait_for_view(page)
        session = page.context.new_cdp_session(page)

        def touch(*frames):
            for index, points in enumerate([*frames, []]):
                kind = "touchEnd" if not points else "touchMove" if index else "touchStart"
                points = [{"x": x, "y": y, "id": n} for n, (x, y) in enumerate(points)]
                session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

        fitted_width = get_view_box(page)[2]
        touch(*([(300 - offset, 650), (300 + offset, 650)] for offset in (50, 75, 100)))
        page.wait_for_function(
            f"document.getElementById('overlay').viewBox.baseVal.width < {0.51 * fitted_width}"
        )
        assert get_view_box(page)[2] == pytest.approx(fitted_width / 2)
        assert page.evaluate("[scrollY, visualViewport.scale]") == [0, 1]

        page.keyboard.press("0")
        page.screenshot()  # Waits for a frame: the compositor applies touch-action.
        touch(*([(300, y)] for y in (700, 650, 600, 550)))
        page.wait_for_function("scrollY > 50")
        assert get_view_box(page)[2] == pytest.approx(fitted_width)


def test_coordinates_are_legible_and_cleared(page):
    readout = page.locator("#coordinates")
    page.mouse.move(*to_screen(page, 300, 190))
    expect(readout).to_have_text("x 300, y 190 · 3.00 mm from the fovea")
    expect(readout).to_have_css("background-color", "rgba(23, 27, 33, 0.9)")
    page.keyboard.press("ArrowDown")
    wait_for_view(page)
    assert readout.is_hidden()
    page.mouse.move(*to_screen(page, 100, 100))
    assert readout.is_visible()
    page.mouse.move(5, 5)
    assert readout.is_hidden()


def test_timeline_change_and_flicker(page):
    markers = page.locator("#timeline circle").evaluate_all(
        "markers => markers.map(({ cx, cy }) => [cx.baseVal.value, cy.baseVal.value])"
    )
    days, areas = (np.array(markers[1:]) - markers[0]).T
    assert days[1] / days[0] == pytest.approx(400 / 100)
    assert areas[1] / areas[0] == pytest.approx((1.5 - 0.25) / (0.5 - 0.25))
    assert areas[0] < 0

    page.locator("#timeline g").nth(1).click()
    assert get_selected_index(page) == 1
    assert "+0.250 mm²" in page.inner_text("#change-facts")
    page.keyboard.press("c")
    wait_for_view(page)
    assert get_path_box(page, "#new") == pytest.approx([120, 80, 22, 22], abs=2)
    (new_colour,) = read_screen_colours(page, (131, 91))
    assert new_colour.argmax() == 1

    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.keyboard.press("f")
    wait_for_view(page)
    for label, expected_red in ("2020-03, baseline", 150), ("2021-03, aligned", 220):
        page.clock.run_for(500)
        assert page.inner_text("#displayed-visit") == label
        assert read_screen_colours(page, (280, 280))[0][0] == pytest.approx(expected_red, abs=3)

    page.keyboard.press("ArrowRight")
    wait_for_view(page)
    assert "too few vessels match" in page.inner_text("#change-facts")
    assert page.locator("#legend").is_hidden()


def test_cohort_figure_follows_the_filters_and_saves(page):
    page.get_by_role("button", name="Cohort").click()

    def get_bar_label(label):
        return page.locator(f'[data-bar="{label}"] text').text_content()

    expected = {"none": "2 (33%)", "0": "1", "0.1–0.3": "2", "≥ 3": "1", "accepted": "1 (17%)"}
    assert {label: get_bar_label(label) for label in expected} == expected
    assert page.locator('[data-panel="3"] circle').count() == 1
    page.select_option("#filter-eye", "OS")
    assert get_bar_label("none") == "1 (33%)"

    with page.expect_download() as download:
        page.click("#save-svg")
    figure = ElementTree.parse(download.value.path()).getroot()
    text = "".join(figure.itertext())
    assert figure.get("width") == "180mm"
    assert "Stage (n = 3)" in text and PATIENT not in text
    with page.expect_download() as download:
        page.click("#save-png")
    picture = Image.open(download.value.path())
    assert picture.width == round(180 / 25.4 * 600)
    assert (213, 94, 0, 255) in [colour for _, colour in picture.getcolors(2**16)]


def test_large_study_sorts_and_filters_and_names_stay_text(tmp_path):
    def get_name(index):
        return f"{index}</script><b>{{{{style}}}}&amp;"

    rows = [
        {"image": get_name(n), "status": "ok" if n % 100 else "error", "grid_count": n or None}
        for n in range(10_000)
    ]
    write_index(tmp_path, [(row, None) for row in rows])
    with open_page() as page:
        page.goto((tmp_path / "index.html").as_uri())
        expect(page.locator("#notice")).to_have_text("The report has no picture of this image.")
        page.get_by_role("button", name="Table").click()
        for expected_index in 9999, 1:
            page.get_by_role("columnheader", name="Count").click()
            assert page.get_by_role("gridcell").first.inner_text() == get_name(expected_index)
        assert page.locator(".virtual-row").count() < 100
        page.select_option("#filter-status", "error")
        page.fill("#search", "77")
        page.get_by_role("gridcell").first.click()
        assert get_listed_names(page) == [get_name(7700)]
        assert page.inner_text("#match-count") == "1 of 10000"
        assert page.locator("b").count() == 0

        write_index(tmp_path, [])
        page.reload()
        expect(page.locator("#match-count")).to_have_text("0 of 0")
