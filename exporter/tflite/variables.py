"""The operators that a READ_VARIABLE needs around it, and that became no layers: its handle, and what assigns to it."""

from bittrue.files.tflite.model import Network, Operator, Tensor


def _handle(name: str) -> Operator:
    return Operator(
        "VAR_HANDLE", (), (Tensor(f"{name}.handle", (), "resource"),), {"container": "", "sharedName": name}
    )


def _assignment(handle: Operator, value: Tensor) -> Operator:
    return Operator("ASSIGN_VARIABLE", (handle.outputs[0], value), ())


def tensors_of(operators: list[Operator]) -> list[Tensor]:
    """All that the operators touch, in order."""
    touched = (tensor for each in operators for tensor in (*each.inputs, *each.outputs, *each.intermediates))
    return [tensor for tensor in dict.fromkeys(touched) if tensor is not None]


class ResourceWriter:
    """Collects the operators of the main subgraph, and those of the subgraph that gives variables their first value."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._initializing: list[Operator] = []
        self._handles: dict[str, Operator] = {}
        self._left: dict[Operator, Tensor] = {}  # by the handle: what an inference leaves in the variable

    def _read(self, handle: Operator, result: Tensor) -> Operator:
        self.operators.append(Operator("READ_VARIABLE", (handle.outputs[0],), (result,)))
        return self.operators[-1]

    def read_lasting(self, name: str, initial: Tensor, left: Tensor | None, result: Tensor) -> Operator:
        """Read what the inference before this one has left."""
        if name not in self._handles:
            self._handles[name] = _handle(name)
            self.operators.append(self._handles[name])
            first_handle = _handle(name)
            self._initializing += [first_handle, _assignment(first_handle, initial)]
        if left is not None:
            self._left[self._handles[name]] = left
        return self._read(self._handles[name], result)

    def read_assigned(self, value: Tensor, result: Tensor) -> Operator:
        """Read what this same inference has assigned. That gets a variable of its own."""
        handle = _handle(result.name)
        self.operators += [handle, _assignment(handle, value)]
        return self._read(handle, result)

    def finish(self) -> tuple[Network, ...]:
        """Assign each variable as early as can be, so that the arena is free again. Returns the further subgraphs."""
        for handle, value in self._left.items():
            last_needed = max(
                place
                for place, operator in enumerate(self.operators)
                if handle.outputs[0] in operator.inputs or value in operator.outputs
            )
            self.operators.insert(last_needed + 1, _assignment(handle, value))
        if not self._initializing:
            return ()
        self.operators.insert(0, Operator("CALL_ONCE", (), (), {"initSubgraphIndex": 1}))
        return (Network(tensors_of(self._initializing), [], [], self._initializing, {}),)
