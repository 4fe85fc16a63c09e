"""Runs one Hydra job, in this process or in DDP processes, and reports its failure."""

import logging
import math
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from drusen.allocator import reuse_freed_memory
from drusen.errors import DrusenError, Interrupted
from drusen.runs.distributed import is_distributed, run_on_ranks

# Lightning's advice to the author of the code, which a user of the command cannot act on.
_IGNORED_WARNINGS = (
    "LeafSpec",
    "Grad strides do not match",
    "configure_optimizers` returned `None`",
    "exists and is not empty",
)


@dataclass(frozen=True)
class HydraJob:
    """The function that Hydra's launcher calls for each job.

    Attributes:
        command: `train` or `evaluate`.
        function: Runs the job, and returns its score.
        on_failure: Receives the message of a job that fails in a sweep.
    """

    command: str
    function: Callable[[DictConfig], float]
    on_failure: Callable[[str], None]

    def run(self, config: DictConfig) -> float:
        """Return the job's score. In a sweep a failure returns -inf, and the other jobs run."""
        hydra = HydraConfig.get()
        is_sweep = hydra.mode == RunMode.MULTIRUN
        if is_sweep:
            print(f"\nJob {hydra.job.num}: {' '.join(hydra.overrides.task)}", flush=True)
        try:
            if is_distributed(config.trainer):
                return run_on_ranks(self.command, config)
            with ExitStack() as stack:
                if is_sweep:
                    from drusen.runs.hardware import reserve_gpu  # Imports torch.

                    stack.enter_context(reserve_gpu(config.trainer, Path(hydra.sweep.dir)))
                return execute_in_process(self.function, config)
        except (DrusenError, OmegaConfBaseException) as error:
            message = str(error)
            with suppress(OSError):
                Path(hydra.runtime.output_dir).rmdir()  # Succeeds only if the job wrote nothing.
            if not is_sweep:
                sys.exit(f"Error: {message}")
            print(f"Job {hydra.job.num} failed: {message}", file=sys.stderr)
        except Exception as error:
            if not is_sweep:
                raise
            message = f"{type(error).__name__}: {error}"
            traceback.print_exc()
        self.on_failure(message)
        return -math.inf  # Optuna aborts on a failed trial, but ranks this last.


def execute_in_process(function: Callable[[DictConfig], float], config: DictConfig) -> float:
    """Call `function(config)` with the command's logging, and return its score."""
    from pytorch_lightning.utilities.exceptions import SIGTERMException  # Imports torch.

    reuse_freed_memory()
    with _configure_logging():
        try:
            return float(function(config))
        except SystemExit as error:
            # Outside the loops' own handlers, Lightning exits with 0 on SIGTERM and 1 on Ctrl-C.
            is_ctrl_c = isinstance(error.__context__, KeyboardInterrupt)
            if is_ctrl_c or isinstance(error, SIGTERMException):
                raise Interrupted from None
            raise


@contextmanager
def _configure_logging() -> Iterator[None]:
    """Print the first rank's messages and quieten Lightning's, until the context exits."""
    from pytorch_lightning.utilities import rank_zero_only
    from pytorch_lightning.utilities.warnings import PossibleUserWarning

    is_first_rank = not getattr(rank_zero_only, "rank", 0) and not int(os.getenv("NODE_RANK", "0"))
    levels = {
        "drusen": logging.INFO if is_first_rank else logging.WARNING,
        "pytorch_lightning": logging.WARNING,
        "lightning_fabric": logging.WARNING,
    }
    with ExitStack() as stack:
        for name, level in levels.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        logger = logging.getLogger("drusen")
        handler = logging.StreamHandler(sys.stdout)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        stack.callback(logger.removeHandler, handler)
        logger.propagate = False
        logger.addHandler(handler)
        stack.enter_context(warnings.catch_warnings(action="ignore", category=PossibleUserWarning))
        warnings.filterwarnings("ignore", f".*({'|'.join(_IGNORED_WARNINGS)})")
        yield
