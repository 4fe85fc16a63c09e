import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import conv2d

from drusen.ops import predict_windows, sliding_window_inference

SIZES = st.integers(1, 40)


@given(SIZES, SIZES, st.integers(1, 20))
def test_tiled_result_equals_whole_image_result(height, width, tile_size):
    image, kernel = torch.rand(1, 2, height, width), torch.rand(3, 2, 5, 5)

    def convolve(x):
        return conv2d(x, kernel, padding=2)

    torch.testing.assert_close(
        sliding_window_inference(convolve, image, tile_size, margin=2), convolve(image)
    )


@given(SIZES, SIZES, st.integers(1, 8))
def test_windows_cover_each_pixel_with_weight_one(height, width, stride):
    image = torch.rand(1, 2, height, width)

    def scale_windows(windows):
        assert windows.shape[1:] == (2, 8, 8)
        return 3 * windows[:, :1]

    torch.testing.assert_close(
        predict_windows(scale_windows, image, 8, stride, 5), 3 * image[:, :1]
    )
