"""The examples in docs/architecture.md, as a user's own package."""

import re
import tomllib

import drusen
from tests.support import ROOT, SMALL, make_fundus_image, read_metrics, run_command


def test_model_and_data_set_from_another_package(eyes, tmp_path, monkeypatch):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    for name, content in re.findall(r"```\w+\n# (\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    # The metadata that installing the package would write.
    groups = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["entry-points"]
    ((group, points),), installed = groups.items(), tmp_path / "my_lab-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: my_lab\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nshallow = {points['shallow']}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)

    choices = "model=shallow", "dataset=clinic", f"dataset.root={eyes}", "model.training.lr=0.05"
    run_command(
        "train",
        "--config-dir",
        "my_conf",
        *choices,
        SMALL,
        "trainer.max_steps=60",
        "model.patches.margin=0",
        "output_dir=run",
    )
    assert read_metrics(tmp_path / "run")["test/aupr"] > 0.6
    model = drusen.load("run/checkpoints/best.ckpt")
    assert (
        model.metadata.arguments == {"width": 16}
        and model.predict(make_fundus_image(50)[0]).mask.any()
    )
