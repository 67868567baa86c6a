"""The commands: parse, call the library, print. Each imports the library only once it runs."""

from bittrue.cli.app import main

__all__ = ["main"]
