"""What several subcommands take: types of argument, and a model with the device to run it on."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import torch

import tenon

SCHEMES = "int8", "fp8", "fp8-tensor", "fp8-block", "mxfp4", "int4"


def text(value: str) -> str:
    if not value.strip():
        raise argparse.ArgumentTypeError("is empty, expected some text")
    return value


def positive(value: str) -> int:
    if not value.isdecimal() or int(value) == 0:
        raise argparse.ArgumentTypeError(f"is {value!r}, expected a positive whole number")
    return int(value)


def best_backend() -> tenon.Backend:
    usable = [backend for backend in tenon.backends() if backend.devices]
    gpus = [backend for backend in usable if backend.device_type == "cuda" and torch.cuda.is_available()]
    cpus = [backend for backend in usable if backend.device_type == "cpu"]
    if not gpus + cpus:
        raise RuntimeError("no back end can run here; see `tenon info`")
    return (gpus + cpus)[0]


def output_path(text: str) -> Path:
    path = Path(text)
    if os.path.isdir(path):
        raise argparse.ArgumentTypeError(f"{path} is a folder, expected a file")
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{path} cannot be written")
    return path


def plot_path(text: str) -> Path:
    path = output_path(text)
    try:
        from tenon.bench.plot import FORMATS
    except ImportError as error:
        raise argparse.ArgumentTypeError(f"{error}; install it with `pip install matplotlib`") from error
    if path.suffix.lower().removeprefix(".") not in FORMATS:
        raise argparse.ArgumentTypeError(f"{path} has no known suffix, expected one of {', '.join(FORMATS)}")
    return path


def require_two_files(args: argparse.Namespace) -> None:
    if args.json and args.plot and args.json.resolve() == args.plot.resolve():
        raise ValueError(f"--json and --plot both name {args.json}, expected two files")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        required=True,
        type=text,
        metavar="NAME_OR_FOLDER",
        help="a model's name on the Hugging Face Hub, or its folder",
    )


def require(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"this command needs {module}: pip install 'tenon-kernels[{extra}]'")


def config_and_tokenizer(name: str) -> tuple[Any, Any]:
    """Refuse a model that Tenon does not serve, before any weights are downloaded."""
    import transformers

    from tenon.transformers._architectures import MODEL_TYPES

    path = Path(name)
    if (path.exists() or name.startswith(("/", "."))) and not (path / "config.json").is_file():
        raise FileNotFoundError(f"--model {name} is not a folder with a config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"--model {name} cannot be loaded: {reason}") from error
    if config.model_type not in MODEL_TYPES:
        raise ValueError(
            f"--model {name} is of type {config.model_type}, expected {' or '.join(MODEL_TYPES)}"
        )

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    return config, transformers.AutoTokenizer.from_pretrained(name)
