"""The command-line flags, and the modes that take each."""

import argparse
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import ctx_tf
from ctx_tf.configs import names
from ctx_tf.utils.errors import UserError

_MODEL_FLAGS = (
    "experiment",
    "context",
    "config_file",
    "params_override",
    "precision",
    "image_size",
)
_TRAINING_FLAGS = (*_MODEL_FLAGS, "epochs", "seed", "batch_size", "learning_rate")


class Mode(NamedTuple):
    description: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    repeatable: tuple[str, ...] = ()  # Which of `data` and `model_dir` it takes as a list.


MODES = {
    "convert": Mode("labelled images to TFRecords", ("data", "output"), ("format",)),
    "train_and_eval": Mode(
        "train or resume, then evaluate; without --data, the demo",
        (),
        ("data", "model_dir", *_TRAINING_FLAGS),
        repeatable=("data",),
    ),
    "train": Mode(
        "train or resume, without evaluation",
        ("data", "model_dir"),
        _TRAINING_FLAGS,
        repeatable=("data",),
    ),
    "eval": Mode(
        "write metrics.json and report.html",
        ("model_dir",),
        ("data", "split", "checkpoint", "output", *_TRAINING_FLAGS),
    ),
    "compare": Mode(
        "compare two models on the same images; give --model_dir twice",
        ("model_dir",),
        ("data", "split", "checkpoint", "output", *_MODEL_FLAGS, "batch_size"),
        repeatable=("model_dir",),
    ),
    "export": Mode(
        "write a SavedModel or an ONNX model",
        ("model_dir", "output"),
        ("format", "data", "checkpoint", *_TRAINING_FLAGS),
    ),
    "predict": Mode(
        "write predictions.json, drawn images and, on request, labels",
        ("model_dir", "input", "output"),
        ("split", "min_score", "labels", "checkpoint", *_MODEL_FLAGS),
    ),
    "serve": Mode(
        "answer HTTP requests", ("model_dir",), ("port", "host", "checkpoint", *_MODEL_FLAGS)
    ),
}

_EXAMPLES = """\
examples:
  ctx-tf --mode=train_and_eval
  ctx-tf --mode=train_and_eval --data=my_images --model_dir=runs/first
  ctx-tf --mode=eval --model_dir=runs/first --split=test
  ctx-tf --mode=export --model_dir=runs/first --output=served
  ctx-tf --mode=predict --model_dir=served --input='photos/*.jpg' --output=predictions"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def _format_overview() -> str:
    lines = ["Context-aware two-stage object detection.", "", "modes:"]
    for name, mode in MODES.items():
        flags = [f"--{flag}" for flag in mode.required] + [f"[--{flag}]" for flag in mode.optional]
        lines.append(f"  {name:<16}{mode.description}")
        lines += textwrap.wrap(
            " ".join(flags), 96, initial_indent=" " * 20, subsequent_indent=" " * 20
        )
    lines += ["", "experiments:"]
    return "\n".join(lines + [f"  {name:<22}{text}" for name, text in names.EXPERIMENTS.items()])


def _build_parser() -> _Parser:
    parser = _Parser(
        prog="ctx-tf",
        usage="%(prog)s --mode=MODE [flags]",
        description=_format_overview(),
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--version", action="version", version=f"ctx-tf {ctx_tf.__version__}")
    add("--mode", required=True, choices=MODES, metavar="MODE")
    add(
        "--data",
        action="append",
        metavar="PATH",
        help="a directory or zip, raw or converted; repeat to train on several",
    )
    add("--model_dir", action="append", metavar="DIR", help="a model directory, or an export")
    add("--input", metavar="PATH", help="an image, video, directory, glob or converted dataset")
    add("--output", metavar="DIR", help="the directory to write to")
    add("--format", metavar="NAME", help="of the labels (default: detected), or of the export")
    add("--experiment", metavar="NAME", help=f"default: {names.DEFAULT_EXPERIMENT}")
    add("--context", choices=names.CONTEXTS, help=f"default: {names.DEFAULT_CONTEXT}")
    add("--config_file", action="append", metavar="FILE", help="YAML settings, or a recipe's name")
    add(
        "--params_override",
        action="append",
        metavar="KEY=VALUE,...",
        help="settings that override the config file's",
    )
    add("--epochs", type=float, help="default: follows the data and the devices")
    add("--image_size", metavar="SIZE", help="512, or 512x640; default: follows the data")
    add("--batch_size", type=int, metavar="COUNT", help="images per step, over all devices")
    add("--learning_rate", type=float, metavar="RATE", help="default: follows the batch size")
    add("--seed", type=int, help="default: 0")
    add("--split", help="train, val, test or all")
    add("--checkpoint", choices=("latest", "best"), help="default: latest")
    add(
        "--precision",
        choices=(*names.PRECISIONS, "int8"),
        help="of evaluation and serving; default: float32, which suits any hardware",
    )
    add("--min_score", type=float, metavar="SCORE", help="drop detections below it")
    add("--labels", metavar="FORMAT", help="also write a dataset: coco, yolo, voc or labelme")
    add("--port", type=int, help="default: 8501")
    add("--host", help="default: 127.0.0.1")
    return parser


def parse_flags(arguments: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """Returns the mode, and the flags that were given, by name."""
    parser = _build_parser()
    flags = vars(parser.parse_args(arguments))
    name = flags.pop("mode")
    mode = MODES[name]
    for flag, value in flags.items():
        if flag not in mode.required + mode.optional:
            parser.error(f"--mode={name} does not take --{flag}")
        if flag != "params_override" and "" in (value if isinstance(value, list) else [value]):
            parser.error(f"--{flag} is empty")
    required = ("model_dir",) if name == "train_and_eval" and "data" in flags else mode.required
    if missing := [f"--{flag}" for flag in required if flag not in flags]:
        parser.error(f"--mode={name} needs {' and '.join(missing)}")
    for flag in ("data", "model_dir"):
        if flag in flags and flag not in mode.repeatable:
            if len(flags[flag]) > 1:
                parser.error(f"--mode={name} takes one --{flag}")
            flags[flag] = flags[flag][0]
    return name, flags
