"""The `tenon` command.

A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. It imports optional packages
only inside `run`, and reports a failure by raising.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import tenon
from tenon.cli import _check, aiter, bench, bench_serve, evaluate, generate, info

__all__ = ["main"]

_COMMANDS = {
    "generate": (generate, "generate text with a transformers model on Tenon's operators"),
    "check": (_check, "test the operators at a model's shapes against the reference"),
    "bench": (bench, "time the operators beside their peers"),
    "bench serve": (bench_serve, "time a model in vLLM with Tenon off and on"),
    "eval": (evaluate, "measure a model's accuracy with Tenon on and off"),
    "aiter": (aiter, "run an engine with Tenon in the place of AITER"),
    "info": (info, "show the build, its back ends and their devices"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="tenon", description=tenon.__doc__)
    parser.add_argument("--version", action="version", version=f"tenon {tenon.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    args = _parser().parse_args(_with_command_joined(sys.argv[1:] if argv is None else argv))
    module, _ = _COMMANDS[args.command]
    try:
        status: int = module.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone. Python flushes stdout again at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        print(f"tenon {args.command}: error: {_one_line(error)}", file=sys.stderr)
        return 1
    return status


def _with_command_joined(argv: Sequence[str]) -> list[str]:
    """To argparse, a command of two words is one argument."""
    command = " ".join(argv[:2])
    return [command, *argv[2:]] if command in _COMMANDS else list(argv)


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    if text and isinstance(error, ImportError | OSError | RuntimeError | ValueError):
        return text
    return f"{type(error).__name__}: {text}".removesuffix(": ")
