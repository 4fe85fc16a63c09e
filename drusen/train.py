"""Train a model and test it: `python -m drusen.train [-m] key=value ...`."""

import logging
import math

from omegaconf import DictConfig

from drusen.errors import require
from drusen.io.files import hash_file
from drusen.runs.command_line import run_command
from drusen.runs.directory import BEST_CHECKPOINT, SECOND_TEST
from drusen.sweeps.callback import finish_interrupted_sweep, record_job_failure

log = logging.getLogger("drusen.train")


def train(cfg: DictConfig) -> float:
    """Build, fit and test one job. Return its best validation score, for Hydra's sweepers."""
    # These import torch, which `--help` and a mistyped override should not wait for.
    from drusen.data.index import DatasetIndex, select_split
    from drusen.inference.segmenter import resolve_checkpoint_path
    from drusen.models.checkpoint import read_checkpoint
    from drusen.runs import builders, evaluation, messages, resume
    from drusen.runs import trainer as trainers
    from drusen.runs.job import Job
    from drusen.runs.record import RunRecord, compute_data_id

    job = Job.from_config("train", cfg)
    config = job.config
    job.reject_overrides(["report"], "only a sweep writes a report")
    limits = trainers.validate_trainer_config(config["trainer"])
    if config.get("rank_sweep"):
        from drusen.sweeps.rank_sweep import run_rank_sweep

        return run_rank_sweep(job)

    # Build the task and the data. Every setting is validated before an image is read.
    index = DatasetIndex.from_config(config["dataset"])
    task = builders.build_task(job, index)
    datamodule = builders.build_datamodule(job, index, task)
    test_sets = []
    if config.get(SECOND_TEST):
        second_index = DatasetIndex.from_config(config[SECOND_TEST], SECOND_TEST)
        second_samples = second_index.prepare_test_samples(task.metadata.preprocessing)
        test_sets.append((second_index, second_samples, job.directory / SECOND_TEST))
    test_sets.append((index, select_split(datamodule.samples, "test"), job.directory))
    length = builders.plan_run_length(job, limits, datamodule)

    # Find out whether the output directory is new, holds this run, or holds another.
    content_ids = [compute_data_id(samples) for _, samples, _ in test_sets]
    if config["init"]:
        content_ids.append(hash_file(resolve_checkpoint_path(config["init"])))
    record = RunRecord(job, datamodule.samples, *content_ids)
    if record.is_finished:
        log.info("This run is already finished. Results are in %s", job.directory)
        return float(record.previous["score"])
    resume_path = resume.find_resume_checkpoint(record)
    if not resume_path and not config["init"]:
        builders.load_pretrained_weights(job, task, index)

    loggers = trainers.build_loggers(job)
    callbacks = trainers.build_callbacks(job, loggers)
    trainer = trainers.build_fit_trainer(record, length, callbacks, loggers, not task.is_full_batch)
    best_path = job.directory / BEST_CHECKPOINT

    with record.open(trainer.is_global_zero), trainers.close_loggers(trainer):
        # Fit.
        messages.log_training_start(job, datamodule, trainer, resume_path)
        if resume_path and trainer.is_global_zero:
            resume.copy_best_checkpoint(resume_path, record, task.metadata)
        if config["init"] and not resume_path:
            evaluation.save_initial_model(trainer, task, datamodule, best_path)
        trainer.fit(task, datamodule, ckpt_path=resume_path)
        require(best_path.exists(), "no validation image with a lesion was scored")
        step_count = trainer.global_step
        seconds = round(trainers.get_training_seconds(trainer), 1)

        # Test the best checkpoint. The main test set comes last.
        for test_set in test_sets:
            metrics = evaluation.evaluate_checkpoint(
                trainer, best_path, *test_set, workers=job.workers, include_validation=True
            )
        if not trainer.is_global_zero:
            return math.nan
        score = read_checkpoint(best_path)[0].monitor_value
        record.finish(score, steps=step_count, training_seconds=seconds)

    messages.log_best_checkpoint(best_path, task.initial_metrics)
    messages.log_test_metrics(metrics, index.target, index.source.demonstration, job.directory)
    return score


def main() -> None:
    """Run the `drusen-train` command."""
    try:
        run_command("train", train, record_job_failure)
    finally:
        finish_interrupted_sweep()


if __name__ == "__main__":
    main()
