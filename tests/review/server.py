"""drusen-review as a process of its own."""

import subprocess
import sys
from contextlib import contextmanager


def set_reviewer(page, name):
    script = f"if (location.protocol === 'http:') localStorage.setItem('reviewer', {name!r})"
    page.context.add_init_script(script)


@contextmanager
def start_server(directory):
    """Yield the process and the URL that it printed. The process is killed at the end."""
    command = sys.executable, "-m", "drusen.review", str(directory), "--no-browser"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            urls = (line.strip() for line in process.stdout if line.startswith("http"))
            yield process, next(urls)
        finally:
            process.kill()
