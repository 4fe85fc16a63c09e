import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageColor, ImageOps

from drusen.errors import DrusenError
from drusen.io.images import DecodedImage, encode_png, load_image
from drusen.io.masks import MaskFormat, load_mask, parse_mask_value
from tests.io.encoders import encode_image, encode_tiff, make_exif, write_file
from tests.support import make_fundus_image

RGB = make_fundus_image(0)[0]
IMAGE = DecodedImage(RGB, name="photo.jpg")
LABELS = np.zeros(RGB.shape[:2], np.int32)
for index in range(40):
    cv2.circle(LABELS, (25 + index % 8 * 17, 35 + index // 8 * 18), 3 + index % 4, index + 1, -1)
MASK = LABELS > 0
PALETTE = np.random.default_rng(0).integers(30, 230, (41, 3))
BRIGHT_PALETTE = np.array([ImageColor.getrgb(f"hsv({i * 37 % 360},100%,100%)") for i in range(41)])
RED, GREEN = (255, 0, 0), (0, 255, 0)


def paint(foreground, background=0, mask=MASK):
    return np.where(mask[..., None], foreground, background).astype(np.uint8).squeeze()


def blur(pixels, sigma=0.8):
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def compute_dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture
def load(tmp_path):
    def load_content(content, image=IMAGE, **options):
        content = encode_image(content, "PNG") if isinstance(content, np.ndarray) else content
        return load_mask(write_file(tmp_path / "mask.png", content), image, MaskFormat(**options))

    return load_content


EXACT_MASKS = {
    "0 and 1": paint(1),
    "1-bit": MASK,
    "16-bit": MASK.astype(np.uint16),
    "1-bit TIFF": encode_image(MASK, "TIFF", compression="group4"),
    "boolean TIFF": encode_tiff(MASK),
    "4-bit TIFF": encode_tiff(paint(15), bitspersample=4),
    "int64 TIFF": encode_tiff(MASK.astype(np.int64)),
    "float TIFF": encode_tiff(MASK * np.float32(0.8) + np.float32(0.1)),
    "GIF": encode_image(paint(255), "GIF"),
    "JPEG": encode_image(paint(255), "JPEG"),
    "soft edges": blur(paint(255), 0.45),
    "red on black": paint(RED),
    "palette": encode_image(Image.fromarray(paint(RED)).quantize(2), "TIFF"),
    "opaque RGBA": paint((*RED, 255), (0, 0, 0, 255)),
    "transparent corners": np.dstack([paint(255), paint(255, 0, MASK | (RGB[..., 0] > 50))]),
    "red layer": paint((*RED, 255), (255, 255, 255, 0)),
    "black layer": paint((0, 0, 0, 255)),
    "translucent layer": paint((*GREEN, 60)),
    "layer over a hidden image": np.dstack([paint(GREEN, RGB), paint(255)]),
    "grey and alpha": encode_image(paint((0, 255)), "TIFF"),
    "two opacities": np.dstack([paint(RED), paint(np.where(LABELS > 36, 240, 70)[..., None])]),
    "red on white": paint((200, 0, 0), 255),
    "yellow on white": paint((255, 255, 0), 255),
    "navy on white": paint((0, 0, 128), 255),
    "grey on white": paint(150, 255),
    "8-bit instances": LABELS.astype(np.uint8),
    "16-bit instances": (LABELS * 1000).astype(np.uint16),
    "float instances": encode_tiff(LABELS.astype(np.float32)),
    "instance colours": paint(PALETTE[LABELS]),
    "instance colours on white": paint(PALETTE[LABELS], 255),
    "instance colours on a layer": np.dstack([paint(PALETTE[LABELS]), paint(128)]),
    "cycling palette": paint(PALETTE[LABELS % 20]),
}


@pytest.mark.parametrize("name", EXACT_MASKS)
def test_exports_give_the_same_mask(load, name):
    assert_array_equal(load(EXACT_MASKS[name]), MASK)


SOFT_MASKS = {
    "soft brush": np.dstack([paint(RED, RED), blur(paint((80 + 4 * LABELS)[..., None]))]),
    "premultiplied soft brush": np.dstack([blur(paint((80 + 4 * LABELS)[..., None]))] * 4),
    "soft brush on black": blur(paint((80 + 4 * LABELS)[..., None] * np.array([1, 0, 0]))),
    "low-quality JPEG": encode_image(paint(255), "JPEG", quality=40),
    "red JPEG": encode_image(paint(RED), "JPEG", quality=90),
    "JPEG on white": encode_image(paint((200, 0, 0), 255), "JPEG", quality=90),
    "antialiased on white": blur(paint((0, 0, 200), 255)),
    "antialiased instances": blur(paint(BRIGHT_PALETTE[LABELS])),
    "16-bit probabilities": blur(MASK * np.uint16(65535), 1.2),
}


@pytest.mark.parametrize("name", SOFT_MASKS)
def test_soft_exports_keep_every_lesion_and_the_area(load, name):
    mask = load(SOFT_MASKS[name])
    assert set(LABELS[mask]) >= set(range(1, 41))
    assert compute_dice(mask, MASK) > 0.93


@pytest.mark.parametrize("interpolation", [cv2.INTER_NEAREST, cv2.INTER_LINEAR])
def test_an_enlarged_probability_map_is_cut_at_half_its_range(interpolation):
    soft = cv2.resize(
        blur(paint(255), 1)[20:70, 10:200], None, fx=6, fy=6, interpolation=interpolation
    )
    soft = np.pad(soft, 100)
    assert_array_equal(load_mask(soft, load_image(soft)), soft > 127)


def test_a_faint_probability_map_is_not_taken_for_instances(load):
    with pytest.raises(DrusenError, match="several classes"):
        load(blur(paint(30), 1.5))


def test_a_mask_value_that_cannot_select_its_class_is_refused(load):
    with pytest.raises(DrusenError, match=r"must be \[r,g,b\], one of: \[128, 0, 0\]"):
        load(paint((128, 0, 0)), mask_value=1)
    with pytest.raises(DrusenError, match="soft edges"):
        load(encode_image(paint(RED), "JPEG"), mask_value=list(RED))
    assert not load(paint(2), mask_value=1).any()


def test_a_faint_stroke_that_touches_a_strong_one_is_kept(load):
    alpha = np.zeros(MASK.shape, np.uint8)
    alpha[50:70, 50:70] = 240
    alpha[50:70, 70:90] = 90
    assert compute_dice(load(np.dstack([paint(RED, RED), blur(alpha)])), alpha > 0) > 0.97


@given(st.integers(4, 300), st.integers(0, 5), st.integers(0, 99))
def test_instance_labels_of_any_count_and_size(count, max_radius, seed):
    rng = np.random.default_rng(seed)
    labels = np.zeros(MASK.shape, np.int32)
    for label in range(1, count + 1):
        center = rng.integers(5, 145, 2).tolist()
        cv2.circle(labels, center, int(rng.integers(max_radius + 1)), label, -1)
    assert_array_equal(load_mask(labels, IMAGE), labels > 0)


def test_thin_instances_that_touch():
    labels = np.zeros(MASK.shape, np.uint8)
    labels[50:60, 50:150] = np.arange(1, 101)
    assert_array_equal(load_mask(labels, IMAGE), labels > 0)


def test_arrays_and_pil_images():
    probabilities = np.where(MASK, 0.9, 0.2)
    for source in MASK, probabilities, MASK * 255.0, LABELS, Image.fromarray(MASK):
        assert_array_equal(load_mask(source, IMAGE), MASK)
    assert not load_mask(probabilities / 2, IMAGE).any()


@pytest.mark.parametrize(
    "pixels",
    [paint(0), paint((0, 0, 0, 255), (0, 0, 0, 255)), paint((*RED, 0), (255, 255, 255, 0))],
)
def test_empty_masks(load, pixels):
    assert not load(pixels).any()


def test_black_on_white_needs_invert_masks(load):
    for content in paint(0, 255), encode_image(paint(0, 255), "JPEG"):
        assert_array_equal(load(content), ~MASK)
        assert_array_equal(load(content, invert_masks=True), MASK)
    assert not load(paint(255, 255), invert_masks=True).any()


@pytest.mark.parametrize(
    ("lesion", "other", "background", "listed"),
    [
        (2, 1, 0, "1, 2"),
        (255, 128, 0, "128, 255"),
        (list(RED), GREEN, 0, r"\[0, 255, 0\], \[255, 0, 0\]"),
        (list(RED), GREEN, 255, r"\[0, 255, 0\], \[255, 0, 0\]"),
    ],
)
def test_several_classes_need_mask_value(load, lesion, other, background, listed):
    pixels = paint(lesion, background)
    pixels[5:20, 5:20] = other
    with pytest.raises(DrusenError, match=rf"mask.png holds several classes: {listed}.*mask_value"):
        load(pixels)
    assert_array_equal(load(pixels, mask_value=lesion), MASK)
    assert load(pixels, mask_value="any").sum() == MASK.sum() + 15 * 15


@pytest.mark.parametrize(
    "content",
    [
        paint((LABELS % 5 + 1)[..., None]),
        np.dstack([paint(np.array([RED, GREEN])[LABELS % 2]), paint(128)]),
        blur(paint(np.array([RED, GREEN])[LABELS % 2])),
        encode_image(paint(np.array([RED, GREEN])[LABELS % 2]), "JPEG"),
        blur(paint(np.array([[255], [100]])[LABELS % 2]), 0.5),
    ],
    ids=["five classes", "layer", "antialiased", "JPEG", "antialiased grey"],
)
def test_classes_are_not_taken_for_instances_or_soft_edges(load, content):
    with pytest.raises(DrusenError, match="several classes"):
        load(content)


@pytest.mark.parametrize(("scale", "thickness"), [(1, 1), (2, 2), (8, 7)])
def test_unfilled_contours_are_refused(scale, thickness):
    filled = cv2.resize(paint(255), None, fx=scale, fy=scale, interpolation=cv2.INTER_NEAREST)
    contours = cv2.findContours(filled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
    outlines = cv2.drawContours(np.zeros_like(filled), contours, -1, 255, thickness)
    with pytest.raises(DrusenError, match="unfilled contours"):
        load_mask(outlines, load_image(filled))


@pytest.mark.parametrize("thickness", [1, 2])
@pytest.mark.parametrize("line_type", [cv2.LINE_8, cv2.LINE_AA])
@pytest.mark.parametrize("background", [0, 255])
def test_contours_of_small_lesions_are_refused(load, thickness, line_type, background):
    pixels = np.full_like(RGB, background)
    for x in range(20, 150, 16):
        cv2.circle(pixels, (x, 70), 4, RED, thickness, line_type)
    with pytest.raises(DrusenError, match="unfilled contours"):
        load(pixels)


def test_a_plaque_with_a_hole_is_not_a_contour(load):
    ring = cv2.circle(paint(0), (85, 75), 35, 255, 30)
    assert_array_equal(load(ring), ring > 0)


def test_paint_flattened_onto_the_image_is_refused(load):
    flattened = paint(GREEN, RGB)
    for content in [
        flattened,
        paint(255, RGB[..., 1:2]),
        paint(255, RGB // 5),
        np.dstack([flattened, paint(255, 0, RGB[..., 0] > 50)]),
        encode_image(flattened, "JPEG"),
        np.where(RGB[..., :1] > 50, flattened, np.uint8(255)),
    ]:
        with pytest.raises(DrusenError, match="flattened onto the photograph"):
            load(content)
    assert_array_equal(load(flattened, mask_value=list(GREEN)), MASK)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_masks_beside_a_rotated_image(load, tmp_path, orientation):
    exif = make_exif(orientation)
    image = load_image(write_file(tmp_path / "a.png", encode_image(RGB, "PNG", exif=exif)))
    tagged = encode_image(MASK, "PNG", exif=exif)
    with Image.open(write_file(tmp_path / "tagged.png", tagged)) as pil_mask:
        upright = np.asarray(ImageOps.exif_transpose(pil_mask))
    assert_array_equal(load(tagged, image), upright)
    assert_array_equal(load(encode_png(upright * np.uint8(255), orientation), image), upright)
    assert_array_equal(load_mask(upright, image), upright)
    assert not load(paint(0), image).any()
    for untagged, setting in (upright, "upright"), (MASK, "stored"):
        assert_array_equal(load(untagged, image, mask_orientation=setting), upright)
        if orientation >= 5:
            assert_array_equal(load(untagged, image), upright)
        else:
            with pytest.raises(DrusenError, match=r"sizes cannot tell.*mask_orientation"):
                load(untagged, image)


def test_a_mask_of_another_size_is_refused(load):
    with pytest.raises(DrusenError, match=r"mask.png is 170×100.*photo.jpg is 170×150"):
        load(MASK[:100])


def test_mask_options_are_validated():
    texts = ["2", "255,0,0", "[255, 0, 0]", "Any"]
    assert list(map(parse_mask_value, texts)) == [2, [255, 0, 0], [255, 0, 0], "any"]
    with pytest.raises(DrusenError, match="--mask-value"):
        parse_mask_value("1,2")
    with pytest.raises(DrusenError, match=r"mask_value must be .* got \[1, 2\]"):
        MaskFormat(mask_value=[1, 2])
    with pytest.raises(DrusenError, match="mask_orientation must be"):
        MaskFormat(mask_orientation="left")
