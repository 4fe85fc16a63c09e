"""Rewrites the command line, and passes it to Hydra."""

import itertools
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import hydra
from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from drusen.config import get_config_directory
from drusen.errors import exit_on_error
from drusen.io.files import hash_values, read_json
from drusen.runs.directory import RUN_RECORD, SWEEP_RECORD, require_writable
from drusen.runs.distributed import is_rank_process, serve_as_rank
from drusen.runs.launch import HydraJob, execute_in_process
from drusen.runs.overrides import parse_overrides, read_stored_overrides

_PATH_KEY = re.compile(
    r"\+{0,2}(output_dir|resume|init|checkpoint|model\.pretrained|hydra\.(run|sweep)\.dir"
    r"|(dataset|second_test)\.(root|masks|manifest|cache_dir|patient_pattern))"
)
# Hydra rejects `+loss=focal`, since the model's config has already selected an option.
_APPENDED_GROUP = re.compile(r"^\+(?=(loss|optimizer|scheduler)=)")
_LIMIT_KEYS = {"trainer.max_time", "trainer.max_steps", "trainer.max_epochs"}
# What Hydra itself may instantiate from the `hydra` config.
_HYDRA_TARGETS = "drusen.sweeps.callback.SweepCallback", "logging.*"


def run_command(
    name: str, function: Callable[[DictConfig], float], on_job_failure: Callable[[str], None]
) -> None:
    """Compose `conf/NAME.yaml` with the process's arguments, and run its job or its sweep.

    Args:
        name: `train` or `evaluate`.
        function: Runs one job, and returns its score.
        on_job_failure: Receives the message of a job that fails in a sweep.
    """
    if is_rank_process():
        serve_as_rank(lambda config: execute_in_process(function, config))
    is_sweep = bool({"-m", "--multirun"} & set(sys.argv))
    # Optuna's own config minimises, which would select the worst trial; `search` maximises.
    arguments = [a.replace("hydra/sweeper=optuna", "hydra/sweeper=search") for a in sys.argv[1:]]
    arguments = [_APPENDED_GROUP.sub("", argument) for argument in arguments]
    arguments = _prepend_resumed_overrides(arguments, is_sweep)
    os.environ["DRUSEN_OUTPUT_DIR"] = str(_find_default_directory(name, arguments))
    hydra_arguments = [_quote_path(a, is_sweep) for a in _force_swept_keys(arguments)]
    hydra_arguments += _get_experiment_mode(arguments)

    def run_job(config: DictConfig) -> float:
        return HydraJob(name, function, on_job_failure).run(config)

    with _use_arguments(hydra_arguments), exit_on_error():
        output_directory = _parse_arguments(arguments).get("output_dir", "outputs")
        require_writable(Path(output_directory).expanduser())
        config_directory = str(get_config_directory())
        hydra.main(config_directory, name, execution_whitelist=_HYDRA_TARGETS)(run_job)()


@contextmanager
def _use_arguments(arguments: Sequence[str]) -> Iterator[None]:
    """Replace `sys.argv`, and treat SIGTERM as Ctrl-C, so that a launcher stops its jobs."""
    original_argv = sys.argv
    sys.argv = [original_argv[0], *arguments]
    original_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        sys.argv = original_argv
        signal.signal(signal.SIGTERM, original_handler)


def _parse_arguments(arguments: Sequence[str]) -> dict[str, str]:
    return parse_overrides(a for a in arguments if "=" in a and not a.startswith("-"))


def _quote_path(argument: str, is_sweep: bool) -> str:
    """Keep a path as typed. Hydra's grammar rejects many, and parses `2024_01` as a number."""
    key, _, value = argument.partition("=")
    is_hydra_syntax = value in ("", "null") or value[0] in "'\"" or "${" in value
    if not _PATH_KEY.fullmatch(key) or is_hydra_syntax:
        return argument
    is_single_value = key.endswith(("dir", "pattern")) or Path(value).expanduser().exists()
    parts = value.split(",") if is_sweep and not is_single_value else [value]

    def quote_part(part: str) -> str:
        if key.endswith("model.pretrained") and part.lower() in ("true", "false"):
            return part
        return QuotedString(os.path.expanduser(part), Quote.single).with_quotes()  # noqa: PTH111

    return f"{key}={','.join(map(quote_part, parts))}"


def _force_swept_keys(arguments: Sequence[str]) -> list[str]:
    """Prefix `++` to the keys of a swept group, which Hydra checks against the default option.

    Each job still rejects a key that its own option does not read.
    """
    values = _parse_arguments(arguments)
    groups = "model", "dataset", "loss", "optimizer", "scheduler"
    swept_groups = [group for group in groups if "," in values.get(group, "")]
    if "experiment" in values:  # It may sweep over models.
        swept_groups.append("model")
    prefixes = tuple(f"{group}." for group in swept_groups)
    return ["++" + a if a.startswith(prefixes) else a for a in arguments]


def _get_experiment_mode(arguments: Sequence[str]) -> list[str]:
    """An experiment may be a sweep, but Hydra reads `hydra.mode` from the command line only."""
    values = _parse_arguments(arguments)
    path = get_config_directory() / "experiment" / f"{values.get('experiment')}.yaml"
    if "hydra.mode" in values or not path.is_file():
        return []
    mode = OmegaConf.select(OmegaConf.load(path), "hydra.mode")
    return [f"hydra.mode={mode}"] if mode else []


def _prepend_resumed_overrides(arguments: list[str], is_sweep: bool) -> list[str]:
    """With `resume=FILE`, make that run's overrides and directory the defaults."""
    values = _parse_arguments(arguments)
    if is_sweep or values.get("resume", "null") == "null":
        return arguments
    run_directory = Path(values["resume"]).expanduser().absolute().parent.parent
    stored_overrides = read_stored_overrides(run_directory)
    if stored_overrides is None:
        return arguments
    replaced_keys = {*values, "output_dir"}
    if replaced_keys & _LIMIT_KEYS:  # A new limit replaces all old ones, which may be exhausted.
        replaced_keys |= _LIMIT_KEYS
    defaults = [o for o in stored_overrides if replaced_keys.isdisjoint(_parse_arguments([o]))]
    if "experiment" in _parse_arguments(defaults):  # One job of a sweep resumes alone.
        defaults.append("hydra.mode=RUN")
    if "output_dir" not in values:
        defaults.append(f"output_dir={run_directory}")
    return defaults + arguments


def _find_default_directory(name: str, arguments: Sequence[str]) -> Path:
    """Derive the name from the arguments, so that the same command finds its unfinished run."""
    values = _parse_arguments(arguments)
    words = [values.get("experiment", name), values.get("dataset"), values.get("model")]
    label = re.sub(r"\W+", "-", " ".join(filter(None, words)))[:60]
    base = f"outputs/{label}-{hash_values(sorted(arguments))[:6]}"
    candidates = (Path(f"{base}-{n}" if n > 1 else base) for n in itertools.count(1))
    return next(
        directory
        for directory in candidates
        if not any(read_json(directory / r).get("finished") for r in (RUN_RECORD, SWEEP_RECORD))
    )
