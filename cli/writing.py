"""Gives every command `--force`, and checks its outputs against the rule in `files/outputs.py` before it starts.

Reports are checked here in full. For its other outputs, a command declares the parameter `overwrite: Overwrite`, which
is no option: it gets `--force` and the paths that the command line names, to hand to the library. A command that
declares `force` itself gets that flag, and keeps its own help for it.
"""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from bittrue.cli import start_up
from bittrue.files import output_kinds
from bittrue.files.outputs import Kind, Overwrite
from bittrue.importer.model_folder import own_files

Command = Callable[..., None]
Force = Annotated[bool, typer.Option("--force", help="Overwrite files that are not bittrue's own earlier output.")]

_REPORTS = {"json": output_kinds.JSON_REPORT, "junit": output_kinds.JUNIT_REPORT, "html": output_kinds.HTML_REPORT}
_OTHER_OUTPUTS = ("output", "c_header", "reduce")
_DATA = ("inputs", "sample", "calibration", "labels")  # which may be folders, or have a key
_CODE = ("model", "metric", "float_model")  # given as text, since FILE.py:NAME is allowed


def _paths_in(parameter: str, value: Any) -> list[Path]:
    """The files that one argument names."""
    if isinstance(value, list | tuple):
        return [path for item in value for path in _paths_in(parameter, item)]
    if isinstance(value, Path) and parameter in _DATA:
        from bittrue.importer.data.reader import files_at  # not at the top, since --help must not wait for NumPy

        return files_at(value)
    if isinstance(value, Path):
        is_firmware = parameter == "against" and value.is_dir()
        return [value, *value.glob("*.[ch]")] if is_firmware else [value]
    if parameter == "classes" and value and os.path.isfile(value):  # noqa: PTH113 (it never raises)
        return [Path(value)]
    if parameter not in _CODE or not value:
        return []
    if parameter == "model" and Path(value).is_dir():
        return own_files(Path(value))
    from bittrue.importer.source import split_source  # this needs NumPy too

    path, name = split_source(value)
    if name is not None:
        return [path]
    return [Path(value)] if parameter == "model" or value.endswith((".py", ".onnx")) else []


def _named_paths(arguments: Mapping[str, Any], but_for: Collection[str]) -> tuple[Path, ...]:
    return tuple(path for key, value in arguments.items() if key not in but_for for path in _paths_in(key, value))


def guarded(command: Command, output: Kind | None = None, more_outputs: tuple[str, ...] = ()) -> Command:
    """`output` is the kind of file that `-o` names, for a command that leaves that check to this function.

    `more_outputs` names the parameters that are outputs of this command only.
    """
    declared = inspect.signature(command).parameters
    kinds = _REPORTS if output is None else {**_REPORTS, "output": output}
    own_outputs = (*_OTHER_OUTPUTS, *more_outputs)

    def run(**arguments: Any) -> None:
        force = arguments["force"] if "force" in declared else arguments.pop("force")
        for parameter in (*own_outputs, *_REPORTS):
            path = arguments.get(parameter)
            if path is None:
                continue
            overwrite = Overwrite(force, _named_paths(arguments, but_for=[parameter]))
            overwrite.require_unprotected(path)
            if parameter in kinds:
                overwrite.require_file(path, kinds[parameter])
        if "overwrite" in declared:
            arguments["overwrite"] = Overwrite(force, _named_paths(arguments, but_for=own_outputs))
        start_up.resume_collection()
        command(**arguments)

    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [parameter.replace(kind=keyword) for name, parameter in declared.items() if name != "overwrite"]
    if "force" not in declared:
        parameters.append(inspect.Parameter("force", keyword, default=False, annotation=Force))
    run.__name__ = command.__name__
    run.__doc__ = command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
