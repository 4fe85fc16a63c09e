"""Runs a job in DDP processes.

Lightning starts its other ranks by repeating the command line, which in a sweep would repeat the
sweep. A distributed job therefore runs in a fresh process that reads its config from a file.
"""

import math
import os
import pickle
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from drusen.errors import DrusenError, Interrupted, exit_on_error
from drusen.io.files import read_json, write_json

_DIRECTORY_VARIABLE = "DRUSEN_RANK_DIRECTORY"
_REQUEST_FILE = "request.pickle"
_REPLY_FILE = "reply.json"


def is_distributed(trainer: Mapping[Any, Any]) -> bool:
    """Return whether the `trainer` config may need more than one process."""
    is_one_device = trainer["devices"] == 1 or re.fullmatch(r"\[\d+\]", str(trainer["devices"]))
    return not (is_one_device and trainer["num_nodes"] == 1 and trainer["strategy"] == "auto")


def run_on_ranks(command: str, config: DictConfig) -> float:
    """Run `python -m drusen.COMMAND` as the job's first local rank, and return its score."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, _REQUEST_FILE).write_bytes(
            pickle.dumps((config, HydraConfig.instance().cfg))
        )
        # The ranks import what this process can, and nothing else from the working directory.
        environment = os.environ | {
            _DIRECTORY_VARIABLE: directory,
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            "PYTHONSAFEPATH": "1",
        }
        process = subprocess.Popen(
            [sys.executable, "-m", f"drusen.{command}"],
            stdin=subprocess.PIPE,
            start_new_session=True,
            env=environment,
        )
        status, is_signalled = _wait_for_ranks(process)
        reply = read_json(Path(directory, _REPLY_FILE))
    if "interrupted" in reply or (is_signalled and status):
        raise Interrupted(reply.get("interrupted", ""))
    if status:
        raise DrusenError(reply.get("error", f"a DDP process exited with status {status}"))
    return float(reply.get("score", math.nan))


def is_rank_process() -> bool:
    """Return whether `run_on_ranks`, or Lightning under it, started this process."""
    return _DIRECTORY_VARIABLE in os.environ


def serve_as_rank(function: Callable[[DictConfig], float]) -> NoReturn:
    """Run the job that `run_on_ranks` requested, write the reply, and exit."""
    directory = Path(os.environ[_DIRECTORY_VARIABLE])
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    config, HydraConfig.instance().cfg = pickle.loads((directory / _REQUEST_FILE).read_bytes())
    reply: dict[str, Any]
    try:
        reply = {"score": function(config)}
    except (DrusenError, OmegaConfBaseException) as error:
        reply = {"error": str(error)}
    except (Interrupted, KeyboardInterrupt) as interruption:
        reply = {"interrupted": str(interruption)}
    # The first rank to fail knows the cause; only rank 0 knows the score.
    if not (directory / _REPLY_FILE).exists() and not math.isnan(reply.get("score", 0)):
        with exit_on_error():
            write_json(directory / _REPLY_FILE, reply)
    sys.exit("score" not in reply)


def forward_signal(process: subprocess.Popen[bytes], signal_number: int) -> None:
    """Send a signal to the process group of the ranks."""
    if hasattr(os, "killpg"):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
    elif signal_number != signal.SIGINT:  # On Windows, the console sends Ctrl-C to every rank.
        process.terminate()


def _wait_for_ranks(process: subprocess.Popen[bytes]) -> tuple[int, bool]:
    """Forward signals until the ranks exit. Return the status, and whether a signal arrived."""
    is_signalled = False

    def handle_signal(signal_number: int, frame: Any) -> None:
        nonlocal is_signalled
        is_signalled = True
        forward_signal(process, signal_number)

    handlers = {n: signal.signal(n, handle_signal) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        with process:
            status = process.wait()
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
    return status, is_signalled


def _exit_with_parent() -> None:
    os.read(0, 1)  # Nothing is sent: this returns when the command's process closes the pipe.
    os._exit(1)
