import functools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import get_fast_overrides, run_command, write_dataset

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Nothing is downloaded, and nothing is written into the checkout."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        # In this process, the client has read its environment already.
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.environ["HF_HOME"])
        patch.setenv("DRUSEN_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(tmp_path_factory.mktemp("work"))
        yield


@pytest.fixture(scope="session")
def eyes(tmp_path_factory):
    """A `dataset=folder` root of 13 images, which splits into 9, 1 and 3."""
    return write_dataset(tmp_path_factory.mktemp("eyes"), range(13))


@pytest.fixture(scope="session")
def trained(eyes, tmp_path_factory):
    """Return a function that trains a model on `eyes` once, and returns its output directory."""

    @functools.cache
    def train(model="drw"):
        directory = tmp_path_factory.mktemp(model)
        run_command("train", *get_fast_overrides(eyes, model), f"output_dir={directory}")
        return directory

    return train


@pytest.fixture(scope="session")
def real_data(pytestconfig):
    directory = pytestconfig.invocation_params.dir / Path(os.environ.get("DRUSEN_DATA", "absent"))
    if not directory.is_dir():
        pytest.skip("DRUSEN_DATA does not name a directory of real images")
    return directory
