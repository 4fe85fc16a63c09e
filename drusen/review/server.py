"""Run the review server until it is interrupted."""

import os
import secrets
import signal
import socket
import tempfile
import threading
import webbrowser
from contextlib import closing, suppress
from pathlib import Path

import uvicorn

from drusen.errors import DrusenError
from drusen.review.app import create_app
from drusen.review.exporter import BackgroundExporter
from drusen.study.export import export_study
from drusen.study.migration import open_study

HOST = "127.0.0.1"


def serve_study(directory: Path, port: int, opens_browser: bool) -> None:
    """Serve the study in `directory` on loopback, and export it once more at the end."""
    with (
        _listen(port) as listener,
        open_study(directory) as study,
        tempfile.TemporaryDirectory() as private_directory,
    ):
        # For torch, which is not loaded yet: its threads would wait for the exporter's core.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        token = secrets.token_urlsafe(24)
        url = f"http://{HOST}:{listener.getsockname()[1]}/?token={token}"
        # uvicorn raises the signal again after its shutdown, and SIGTERM must not skip the export.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with closing(BackgroundExporter(directory)) as exporter, suppress(KeyboardInterrupt):
            app = create_app(study, exporter, token)
            # The access log would show the token.
            config = uvicorn.Config(app, log_level="warning", access_log=False, ws="none")
            print(f"Reviewing {directory}. Press Ctrl+C to stop.\n{url}", flush=True)
            if opens_browser:
                _open_browser(url, Path(private_directory))
            uvicorn.Server(config).run([listener])
        if exporter.is_pending:
            export_study(study)
    print(f"The tables in {directory} are up to date.")


def _listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise DrusenError(f"cannot listen on port {port}: {reason}; use another --port") from None
    # Connections inherit this. Nagle's algorithm would delay each small response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _open_browser(url: str, private_directory: Path) -> None:
    """Redirect through a private file: other users can read a browser's command line."""
    path = private_directory / "review.html"
    path.write_text(f'<!doctype html><meta http-equiv="refresh" content="0; url={url}">', "utf-8")
    # A text-mode browser blocks until it exits.
    threading.Thread(target=webbrowser.open, args=(path.as_uri(),), daemon=True).start()
