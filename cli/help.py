"""Commands whose `--help` shows a flag without a value. Typer would print `<bool>` after it, as if it took one."""

from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption


def _without_values_for_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_values_for_flags(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_values_for_flags(super().get_params(ctx))
