"""Find and measure drusen. The results are a study, with masks, CSV tables and index.html."""

import argparse
import atexit
import gc
import sys
from collections.abc import Sequence
from pathlib import Path

from drusen.allocator import pause_garbage_collection, reuse_freed_memory
from drusen.errors import exit_on_error, require

_MEASURING_OPTIONS = ("checkpoint", "masks", "manifest", "um_per_px", "probabilities")


def main(arguments: Sequence[str] | None = None) -> None:
    """The `drusen-predict` command."""
    options = _build_parser().parse_intermixed_args(arguments)
    # Each branch imports what it needs, so that --help does not load torch.
    with exit_on_error():
        if options.remove or options.discard:
            _run_removal(options)
        else:
            _run_measurement(options)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="drusen-predict", description=__doc__)
    add = parser.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="images, directories or patterns")
    add("--out", required=True, type=_parse_path, metavar="DIR", help="the results directory")
    add("--checkpoint", metavar="FILE", help="your own best.ckpt (default: the bundled model)")
    add("--manifest", type=_parse_path, metavar="TABLE", help="patients, visits, landmarks, scales")
    add("--um-per-px", type=_parse_decimal, metavar="X", help="the scale (default: disc to fovea)")
    add("--probabilities", action="store_true", help="also write each probability map")
    add("--no-report", action="store_false", dest="report", help="write no index.html")
    add("--device", default="auto", metavar="NAME", help="cpu, cuda, cuda:1... (default: the best)")

    add = parser.add_argument_group("your own masks").add_argument
    add("--masks", type=_parse_path, metavar="DIR", help="measure these masks, paired by name")
    add("--mask-value", metavar="VALUE", help="the class to take: a grey level, R,G,B or any")
    add("--invert-masks", action="store_true", help="the lesions are black on white")
    add(
        "--mask-orientation",
        choices=("auto", "upright", "stored"),
        default="auto",
        help="whether a mask was drawn on the rotated image as shown or as stored",
    )

    add = parser.add_argument_group("changing a study").add_mutually_exclusive_group().add_argument
    add("--remove", action="store_true", help="remove the INPUT images from the study")
    add(
        "--discard",
        action="append",
        metavar="WHAT",
        help="discard what you supplied for the INPUT images: mask, landmarks, scale, eye, review, "
        "a column's name or all (repeatable)",
    )
    return parser


def _run_measurement(options: argparse.Namespace) -> None:
    with pause_garbage_collection():  # It would scan the libraries' objects again and again.
        from drusen.io.masks import MaskFormat, parse_mask_value
        from drusen.study.request import Request
        from drusen.study.run import run_batch

    mask_value = None if options.mask_value is None else parse_mask_value(options.mask_value)
    request = Request(
        options.inputs,
        options.out,
        report=options.report,
        mask_format=MaskFormat(mask_value, options.invert_masks, options.mask_orientation),
        device=options.device,
        **{name: getattr(options, name) for name in _MEASURING_OPTIONS},
    )
    reuse_freed_memory()
    atexit.register(gc.freeze)  # Skips the collection of those objects at exit.
    statuses = run_batch(request)
    counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    report = f", and the report is {options.out / 'index.html'}" if options.report else ""
    print(f"{counts or 'No image was read'}. Results are in {options.out / 'results.csv'}{report}")
    if statuses["error"]:
        sys.exit(1)


def _run_removal(options: argparse.Namespace) -> None:
    from drusen.study.removal import discard_values, remove_images

    for name in _MEASURING_OPTIONS:
        flag = "--" + name.replace("_", "-")
        require(not getattr(options, name), f"--remove and --discard measure nothing: omit {flag}")
    if options.remove:
        count = remove_images(options.out, options.inputs)
        print(f"Removed {count} of the images in {options.out}")
    else:
        count = discard_values(options.out, options.inputs, options.discard)
        print(f"Discarded {', '.join(options.discard)} for {count} of the images in {options.out}")


def _parse_decimal(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, got {text!r}") from None


def _parse_path(text: str) -> Path:
    return Path(text).expanduser()


if __name__ == "__main__":
    main()
