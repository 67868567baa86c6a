"""LiteRT interpreters: in this process for our own files, and in another for files that could crash it."""

import contextlib
import importlib
import math
import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from bittrue.files import brief
from bittrue.files.tflite.reader import read_network
from bittrue.files.tflite.schema import litert
from bittrue.files.values import Array, Arrays

# LiteRT's name for each set of kernels. XNNPACK, the default, leaves what it lacks to the optimized ones.
KERNELS = {"XNNPACK": "AUTO", "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
MICRO = "tflite-micro"
Ports = list[dict[str, Any]]  # as LiteRT describes them


class Session:
    """An interpreter that follows the size of each batch, and that threads may share.

    Tensors other than the outputs can be read only with `keep_tensors`, and only without XNNPACK.
    """

    def __init__(self, content: bytes, threads: int, kernels: str = "XNNPACK", keep_tensors: bool = False) -> None:
        module = litert("interpreter")
        self._interpreter = module.Interpreter(
            model_content=content,
            num_threads=threads,
            experimental_op_resolver_type=module.OpResolverType[KERNELS[kernels]],
            experimental_preserve_all_tensors=keep_tensors,
        )
        self.inputs: Ports = self._interpreter.get_input_details()
        self.outputs: Ports = self._interpreter.get_output_details()
        self._shapes: list[tuple[int, ...]] | None = None
        self._lock = threading.Lock()

    def run(self, inputs: Sequence[Array], tensors: Sequence[int] = ()) -> Arrays:
        """The outputs, and after them the tensors with these numbers."""
        shapes = [x.shape for x in inputs]
        with self._lock:
            if shapes != self._shapes:
                self._shapes = None
                for port, shape in zip(self.inputs, shapes):
                    self._interpreter.resize_tensor_input(port["index"], shape)
                self._interpreter.allocate_tensors()
                self._shapes = shapes
            for port, x in zip(self.inputs, inputs):
                self._interpreter.set_tensor(port["index"], x)
            self._interpreter.invoke()
            return [self._interpreter.get_tensor(x) for x in (*(port["index"] for port in self.outputs), *tensors)]


class _MicroSession:
    """tflite-micro itself, on one input at a time."""

    def __init__(self, content: bytes, threads: int, kernels: str, keep_tensors: bool) -> None:
        runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
        network = read_network(content)
        room = 2**22 + 8 * sum(math.prod(x.shape) for op in network.operators for x in (*op.outputs, *network.inputs))
        self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=room)
        self.inputs: Ports = [{} for _ in network.inputs]
        self.outputs: Ports = [{} for _ in network.outputs]

    def run(self, inputs: Sequence[Array], tensors: Sequence[int] = ()) -> Arrays:
        for index, x in enumerate(inputs):
            self._interpreter.set_input(x, index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index).copy() for index in range(len(self.outputs))]


class IsolatedSession:
    """A `Session` in a process of its own. The kernels trust a file's shapes and indices, and crash on damaged ones."""

    def __init__(self, content: bytes, threads: int, kernels: str = "XNNPACK", keep_tensors: bool = False) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],  # -P: import nothing from the user's folder
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, _end, self._process)
        self._lock = threading.Lock()
        self.inputs, self.outputs = self._ask(content, threads, kernels, keep_tensors)

    def _ask(self, *request: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                pickle.dump(request, self._process.stdin)
                self._process.stdin.flush()
                answer = pickle.load(self._process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                raise RuntimeError("it crashed") from None
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer

    def run(self, inputs: Sequence[Array], tensors: Sequence[int] = ()) -> Arrays:
        return self._ask(inputs, tensors)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(OSError), process:  # closes the pipes and waits
        pass


def _serve() -> None:
    """The other end of an `IsolatedSession`. The first request opens the file, and an error is answered as text."""
    answers = os.fdopen(os.dup(1), "wb")
    session: Session | _MicroSession | None = None
    os.dup2(2, 1)  # whatever LiteRT prints must not get among the answers
    while True:
        request = pickle.load(sys.stdin.buffer)
        answer: object
        try:
            if session is None:
                session = (_MicroSession if request[2] == MICRO else Session)(*request)
                answer = session.inputs, session.outputs
            else:
                answer = session.run(*request)
        except Exception as error:
            answer = brief(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
