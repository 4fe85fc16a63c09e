import signal
import socket

import pytest

from tests.support import (
    SMALL,
    load_raw_checkpoint,
    read_metrics,
    read_rows,
    run_command,
    start_command,
    wait_for_exit,
    wait_for_file,
)
from tests.training_support import get_scalars, read_events

DDP = "trainer=ddp", "trainer.accelerator=cpu", "trainer.devices=2"


def test_sweep_of_a_direct_fit_and_a_network(eyes, tmp_path, capfd):
    """Both jobs start with an empty cache, which their two ranks fill concurrently."""
    data = "dataset=folder", f"dataset.root={eyes}", f"dataset.cache_dir={tmp_path / 'cache'}"
    short = SMALL, "model.pretrained=false", "model.patches.batch_size=2", "trainer.max_steps=2"
    directory = tmp_path / "out"
    sweep = "-m", "model=unet,sfl_paper", "dataset.val_fraction=0.2", f"output_dir={directory}"
    run_command("train", *data, *DDP, *short, "model.patches.margin=0", *sweep)
    output = "".join(capfd.readouterr())
    assert output.count("2 × cpu") == 2 and "Traceback" not in output
    assert [row["status"] for row in read_rows(directory / "summary.csv")] == ["ok"] * 2
    for job in "01":
        assert len(read_rows(directory / job / "per_image.csv")) == 3
        assert len(get_scalars(read_events(directory / job), "val/aupr")) == 1
    # Rank 1 validated one of the two images, so it had received the fitted model.
    assert read_metrics(directory / "1")["val/aupr"] > 0.9


def test_two_nodes_give_the_metrics_of_one_process(trained, eyes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    checkpoint = f"checkpoint={trained() / 'checkpoints/best.ckpt'}"
    data = "dataset=folder", f"dataset.root={eyes}"
    command = "evaluate", checkpoint, *data, "trainer.accelerator=cpu"
    nodes = "trainer=ddp", "trainer.devices=1", "trainer.num_nodes=2"
    processes = [
        start_command(*command, *nodes, f"output_dir={tmp_path}/two", env=env | {"NODE_RANK": rank})
        for rank in "01"
    ]
    for process in processes:
        wait_for_exit(process)
    run_command(*command, f"output_dir={tmp_path}/one")
    assert read_metrics(tmp_path / "two") == pytest.approx(read_metrics(tmp_path / "one"), abs=1e-6)
    assert read_metrics(tmp_path / "two")["test/photographs"] == 3


def test_interrupted_fine_tuning_resumes(trained, eyes, tmp_path):
    settings = (
        "trainer.max_steps=12",
        "trainer.max_time=00:01:00:00",
        "model.training.epoch_steps=3",
    )
    init = f"init={trained() / 'checkpoints/best.ckpt'}", "model.patches.margin=0"
    data = "dataset=folder", f"dataset.root={eyes}", "dataset.window=32"
    command = "train", *data, *init, *DDP, *settings, f"output_dir={tmp_path}"
    process = start_command(*command)
    wait_for_file(tmp_path / "checkpoints/last.ckpt", process)
    process.send_signal(signal.SIGTERM)
    assert "Stopped at step" in wait_for_exit(process, 130)
    assert load_raw_checkpoint(tmp_path)["global_step"] < 12
    output = wait_for_exit(start_command(*command))
    assert "Resuming" in output and "Validation before fine-tuning" in output
    checkpoint = load_raw_checkpoint(tmp_path)
    assert checkpoint["global_step"] == checkpoint["optimizer_states"][0]["state"][0]["step"] == 12
