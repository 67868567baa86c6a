"""A LiteRT interpreter in this process, for files that bittrue has just written."""

import threading
from collections.abc import Sequence
from typing import Any

from bittrue.files.tflite.schema import litert
from bittrue.files.values import Array, Arrays, Shape

# LiteRT's name for each set of kernels. XNNPACK, the default, leaves what it lacks to the optimized ones.
KERNELS = {"XNNPACK": "AUTO", "optimized": "BUILTIN_WITHOUT_DEFAULT_DELEGATES", "reference": "BUILTIN_REF"}
MICRO = "tflite-micro"  # in place of a set of kernels, it selects that runtime
PortDetails = list[dict[str, Any]]  # inputs or outputs, as LiteRT describes them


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
        self.inputs: PortDetails = self._interpreter.get_input_details()
        self.outputs: PortDetails = self._interpreter.get_output_details()
        self._allocated_shapes: list[Shape] | None = None
        self._lock = threading.Lock()

    def _allocate_for(self, shapes: list[Shape]) -> None:
        if shapes == self._allocated_shapes:
            return
        self._allocated_shapes = None  # in case one of the next calls fails
        for port, shape in zip(self.inputs, shapes):
            self._interpreter.resize_tensor_input(port["index"], shape)
        self._interpreter.allocate_tensors()
        self._allocated_shapes = shapes

    def run(self, inputs: Sequence[Array], tensors: Sequence[int] = ()) -> Arrays:
        """The outputs, and after them the tensors with these numbers."""
        output_numbers = [port["index"] for port in self.outputs]
        with self._lock:
            self._allocate_for([values.shape for values in inputs])
            for port, values in zip(self.inputs, inputs):
                self._interpreter.set_tensor(port["index"], values)
            self._interpreter.invoke()
            return [self._interpreter.get_tensor(number) for number in (*output_numbers, *tensors)]
