"""The precision settings are global, so each case runs in a forked process."""

import os
import threading

import pytest
import torch

from drusen.ops.precision import use_full_precision

CUDA = torch.device("cuda")  # The settings need no GPU.
LEVELS = {
    "global": torch.backends,
    "cudnn": torch.backends.cudnn,
    "conv": torch.backends.cudnn.conv,
}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def run_forked(function):
    """Return whether `function` returned True in a child process."""
    if not (pid := os.fork()):
        try:
            os._exit(0 if function() else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


def get_settings():
    return [backend.fp32_precision for backend in LEVELS.values()]


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("level", LEVELS)
def test_callers_setting_is_overridden_and_restored(level, precision):
    def check():
        LEVELS[level].fp32_precision = precision
        torch.backends.cudnn.benchmark = torch.backends.cudnn.deterministic = True
        before = get_settings()
        with use_full_precision(CUDA):
            assert torch.conv2d(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 2, 2)) == 4
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
            assert torch.backends.cudnn.benchmark and torch.backends.cudnn.deterministic
        return get_settings() == before

    assert run_forked(check)


def test_inherited_setting_is_still_inherited_afterwards():
    def check():
        torch.backends.fp32_precision = "tf32"
        with use_full_precision(CUDA):
            pass
        torch.backends.fp32_precision = "ieee"
        return torch.backends.cudnn.conv.fp32_precision == "ieee"

    assert run_forked(check)


def test_last_thread_to_exit_restores_the_setting():
    def check():
        before = get_settings()
        entered, may_exit = threading.Event(), threading.Event()

        def hold():
            with use_full_precision(CUDA):
                entered.set()
                may_exit.wait()

        thread = threading.Thread(target=hold)
        with use_full_precision(CUDA):
            thread.start()
            entered.wait()
        during = torch.backends.cudnn.conv.fp32_precision
        may_exit.set()
        thread.join()
        return during == "ieee" and get_settings() == before != ["ieee"] * 3

    assert run_forked(check)


def test_autocast_is_disabled():
    with torch.autocast("cpu", torch.bfloat16), use_full_precision(torch.device("cpu")):
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
