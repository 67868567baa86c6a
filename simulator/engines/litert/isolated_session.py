"""A TFLite interpreter in a child process, for files from elsewhere.

The kernels trust a file's shapes and indices, and crash on damaged ones. In a child, such a crash becomes an error.
This module is also the child's program. Requests and answers are pickled over its standard input and output: the first
request opens the file, and each later one runs a batch. An answer that is a string is an error message.
"""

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
from bittrue.files.tflite.model import Network
from bittrue.files.tflite.reader import read_network
from bittrue.files.values import Array, Arrays
from bittrue.simulator.engines.litert.session import MICRO, PortDetails, Session


class IsolatedSession:
    """It has the interface of `Session`. With `kernels=MICRO`, the child runs tflite-micro."""

    def __init__(self, content: bytes, threads: int, kernels: str = "XNNPACK", keep_tensors: bool = False) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],  # -P: import nothing from the user's folder
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        weakref.finalize(self, _end_process, self._process)
        self._lock = threading.Lock()
        self.inputs, self.outputs = self._request(content, threads, kernels, keep_tensors)

    def _request(self, *arguments: object) -> Any:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                pickle.dump(arguments, self._process.stdin)
                self._process.stdin.flush()
                answer = pickle.load(self._process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                raise RuntimeError("it crashed") from None
        if isinstance(answer, str):
            raise RuntimeError(answer)
        return answer

    def run(self, inputs: Sequence[Array], tensors: Sequence[int] = (), afresh: bool = False) -> Arrays:
        """With `afresh`, the file is opened again first. A runtime's own reset does not run CALL_ONCE again."""
        return self._request(inputs, tensors, afresh)


def _end_process(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with contextlib.suppress(OSError), process:  # leaving the block closes the pipes and waits
        pass


def _arena_bytes(network: Network) -> int:
    """A generous bound: for every operator, 8 bytes for each value of its results and of the network's inputs.

    It is never so small that the C library reuses memory for it, since SPACE_TO_BATCH_ND counts on finding zeros.
    """
    values = 0
    for operator in network.operators:
        values += sum(math.prod(tensor.shape) for tensor in (*operator.outputs, *network.inputs))
    return 2**26 + 8 * values


class _MicroSession:
    """tflite-micro itself, on one input at a time. It shows only the outputs, and no details of the ports."""

    def __init__(self, content: bytes) -> None:
        runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
        network = read_network(content)
        self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=_arena_bytes(network))
        self.inputs: PortDetails = [{} for _ in network.inputs]
        self.outputs: PortDetails = [{} for _ in network.outputs]

    def run(self, inputs: Sequence[Array], tensors: Sequence[int] = ()) -> Arrays:
        for index, values in enumerate(inputs):
            self._interpreter.set_input(values, index)
        self._interpreter.invoke()
        return [self._interpreter.get_output(index).copy() for index in range(len(self.outputs))]


def _open_session(content: bytes, threads: int, kernels: str, keep_tensors: bool) -> Session | _MicroSession:
    if kernels == MICRO:
        return _MicroSession(content)
    return Session(content, threads, kernels, keep_tensors)


def _serve() -> None:
    """The child's loop. It ends when the parent kills the process or closes the pipe."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the runtime prints must not get among the answers
    session = None
    opening: tuple[Any, ...] = ()
    while True:
        arguments = pickle.load(sys.stdin.buffer)
        answer: object
        try:
            if session is None:
                opening = arguments
                session = _open_session(*opening)
                answer = (session.inputs, session.outputs)
            else:
                inputs, tensors, afresh = arguments
                if afresh:
                    session = _open_session(*opening)
                answer = session.run(inputs, tensors)
        except Exception as error:
            answer = brief(error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
