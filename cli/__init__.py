"""The commands: parse, call the library, print. Each imports the library only once it runs."""

from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    # Even typer is imported only here, where Ctrl-C is handled.
    try:
        from bittrue.cli import process, start_up

        is_program = arguments is None
        with (
            process.interruptible(is_program),
            process.ignoring_closed_pipes(),
            start_up.pausing_collection(is_program),
        ):
            from bittrue.cli.app import run_command

            return run_command(arguments)
    except KeyboardInterrupt:
        return 130
