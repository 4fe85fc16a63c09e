"""Test a checkpoint on a data set: `python -m drusen.evaluate checkpoint=FILE key=value ...`."""

import logging
import math

from omegaconf import DictConfig

from drusen.errors import require
from drusen.io.files import hash_file
from drusen.runs.command_line import run_command
from drusen.sweeps.callback import finish_interrupted_sweep, record_job_failure

log = logging.getLogger("drusen.evaluate")


def evaluate(cfg: DictConfig) -> float:
    """Run one job, and return its test AUPR."""
    # These import torch, which `--help` and a mistyped override should not wait for.
    from drusen.data.index import DatasetIndex
    from drusen.inference.segmenter import resolve_checkpoint_path
    from drusen.models.checkpoint import read_checkpoint
    from drusen.runs.evaluation import evaluate_checkpoint
    from drusen.runs.job import Job
    from drusen.runs.messages import log_test_metrics
    from drusen.runs.record import RunRecord
    from drusen.runs.trainer import build_test_trainer, validate_trainer_config

    job = Job.from_config("evaluate", cfg)
    validate_trainer_config(job.config["trainer"])
    workers = job.workers
    trainer = build_test_trainer(job)
    checkpoint_path = resolve_checkpoint_path(job.config["checkpoint"])
    metadata, _ = read_checkpoint(checkpoint_path)

    index = DatasetIndex.from_config(job.config["dataset"])
    samples = index.exclude_seen(index.prepare_test_samples(metadata.preprocessing), metadata.seen)
    require(samples, "the checkpoint was fitted or validated on every one of these images")
    if metadata.target != index.target:
        log.info("The model finds %s, but these masks show %s", metadata.target, index.target)

    record = RunRecord(job, samples, hash_file(checkpoint_path))
    with record.open(trainer.is_global_zero):
        metrics = evaluate_checkpoint(
            trainer, checkpoint_path, index, samples, job.directory, workers=workers, clinical=True
        )
        if not trainer.is_global_zero:
            return math.nan
        record.finish(metrics["test/aupr"])

    is_demonstration = metadata.demonstration or index.source.demonstration
    log_test_metrics(metrics, index.target, is_demonstration, job.directory)
    return metrics["test/aupr"]


def main() -> None:
    """Run the `drusen-evaluate` command."""
    try:
        run_command("evaluate", evaluate, record_job_failure)
    finally:
        finish_interrupted_sweep()


if __name__ == "__main__":
    main()
