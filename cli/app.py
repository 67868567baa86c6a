"""The program: its commands, its exit status, and what it says when something goes wrong."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import bittrue
from bittrue.cli import (
    compare,
    convert,
    demo,
    describe,
    diff,
    evaluate,
    export,
    firmware,
    golden,
    inspect,
    output,
    quantize,
    run,
)
from bittrue.cli.help import Command, Group
from bittrue.cli.writing import guarded
from bittrue.files import BittrueError, BittrueWarning, MismatchError, brief
from bittrue.files.output_kinds import EXPORT, RUN_RESULT
from bittrue.simulator.engines.native import paths

app = typer.Typer(
    cls=Group,
    help="Convert, simulate, export and test quantized networks bit for bit: for the MAX7800x, tflite-micro "
    "and ONNX Runtime.",
    epilog="Exit status: 0 if done or equal; 1 if values differ or the network does not fit; 2 for any other error.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS = (  # the help lists them in this order, which is that of their usual use
    guarded(demo.demo),
    guarded(convert.convert),
    guarded(evaluate.evaluate),
    guarded(inspect.inspect),
    guarded(run.run, output=RUN_RESULT),
    guarded(compare.compare),
    guarded(export.export, output=EXPORT),
    guarded(firmware.firmware),
    guarded(quantize.quantize, more_outputs=("policy",)),
    guarded(describe.describe),
    guarded(diff.diff),
)
for command in _COMMANDS:
    app.command(cls=Command)(command)
for subcommand in golden.app.registered_commands:
    assert subcommand.callback is not None
    subcommand.callback = guarded(subcommand.callback)
    subcommand.cls = Command
app.add_typer(golden.app, name="golden", cls=Group)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"bittrue {bittrue.__version__}")
        built = paths.is_built()
        output.say(f"engine native, path {paths.chosen().name}" if built else f"engine onnxruntime; {paths.NOT_BUILT}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and the engine."),
    ] = False,
) -> None:
    pass


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    seen = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            output.complain("warning", message)

    with warnings.catch_warnings():
        warnings.simplefilter("always", BittrueWarning)
        warnings.showwarning = show
        yield


def run_command(arguments: Sequence[str] | None = None) -> int:
    try:
        with _warnings_as_lines():
            # On Windows, typer would take `x[1].npy` for a pattern, and open `x1.npy`.
            app(arguments, prog_name="bittrue", windows_expand_args=False)
    except SystemExit as end:
        return end.code if isinstance(end.code, int) else 2
    except Exception as error:
        if os.environ.get("BITTRUE_DEBUG"):
            raise
        unexpected = f"unexpected {type(error).__name__}: {brief(error)}\nSet BITTRUE_DEBUG=1 to see where."
        output.complain("error", error if isinstance(error, BittrueError | OSError) else unexpected)
        return 1 if isinstance(error, MismatchError) else 2  # 1 always means that values differ
    return 0
