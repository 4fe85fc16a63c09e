"""Write a checkpoint as the bundled model is stored: float16 weights, no optimiser state."""

import argparse
from pathlib import Path

import torch

from drusen.io.files import open_atomic
from drusen.models.checkpoint import BUNDLED_DIRECTORY, load_checkpoint


def convert_to_float16(state):
    """Convert the weights; biases and batch-norm statistics are few, and need float32's range."""
    return {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in state.items()}


def write_bundle(metadata, model_state, path):
    """Write `metadata` and `model_state`, a model's own `state_dict()`, to `path` atomically."""
    state = {f"model.{name}": tensor for name, tensor in convert_to_float16(model_state).items()}
    with open_atomic(path) as file:
        torch.save({"drusen": metadata.to_dict(), "state_dict": state}, file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--out", type=Path, default=BUNDLED_DIRECTORY / "drw.ckpt")
    options = parser.parse_args()
    model, metadata = load_checkpoint(options.checkpoint)
    write_bundle(metadata, model.state_dict(), options.out)
    print(f"{options.out}: {options.out.stat().st_size / 1e6:.1f} MB")
