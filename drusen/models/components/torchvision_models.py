"""torchvision's model definitions, imported without the rest of torchvision.

`import torchvision` also imports its detection operators, and with them `torch._dynamo`. That costs
as much CPU time as `import torch`, in every `drusen-predict`. The model files use relative imports
only, so they are imported here under another package name, whose `__init__` files are not run. The
real `torchvision` package is not affected.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

_PACKAGE = "_drusen_torchvision"


def import_torchvision_model(name: str) -> Any:
    """Import the module `torchvision/models/<name>.py`."""
    return importlib.import_module(f"{_PACKAGE}.models.{name}")


def _register_packages() -> None:
    installed = importlib.util.find_spec("torchvision")
    if installed is None or installed.origin is None:
        raise ModuleNotFoundError("No module named 'torchvision'", name="torchvision")
    root = Path(installed.origin).parent
    for name, directory in (_PACKAGE, root), (f"{_PACKAGE}.models", root / "models"):
        spec = ModuleSpec(name, loader=None)
        spec.submodule_search_locations = [str(directory)]
        sys.modules[name] = importlib.util.module_from_spec(spec)


_register_packages()  # At import, so that a spawned process can unpickle these models.
