"""Running a float TFLite file on LiteRT: to check a conversion's reading of it, or to score it beside the result."""

from collections.abc import Sequence

import numpy as np

from bittrue.files import InputError, PathLike, UnsupportedError, brief, listing
from bittrue.files.tflite.model import Network, Tensor
from bittrue.files.values import Array, Arrays
from bittrue.simulator.engines.litert.isolated_session import IsolatedSession


class FloatTFLiteFile:
    def __init__(self, content: bytes, network: Network, path: PathLike) -> None:
        """`network` is the one in `content`, and `path` is only for messages."""
        self._content = content
        self._network = network
        self._path = path
        self._session: IsolatedSession | None = None

    def run_once(self, inputs: Sequence[Array], tensors: Sequence[Tensor]) -> Arrays:
        """Any of its tensors, for inputs of the shapes that the file declares. Its state is the initial one."""
        has_state = any(tensor.is_variable for tensor in self._network.tensors)
        try:
            if self._session is None:
                self._session = IsolatedSession(self._content, threads=1, kernels="optimized", keep_tensors=True)
            results = self._session.run(inputs, [tensor.number for tensor in tensors], afresh=has_state)
        except RuntimeError as error:
            raise UnsupportedError(
                f"{self._path}: LiteRT cannot run it: {brief(error)}\n"
                "Convert the Keras model to TFLite again, or export it to ONNX."
            ) from error
        return results[len(self._network.outputs) :]

    def _require_own_inputs(self, batch: Sequence[Array]) -> None:
        ports = self._network.inputs
        fit = len(batch) == len(ports) and all(
            port.shape and port.shape[0] and x.shape[1:] == port.shape[1:] and not port.scale
            for x, port in zip(batch, ports)
        )
        if not fit:
            raise InputError(
                f"{self._path}: takes {listing(f'{port.dtype} of shape {port.shape}' for port in ports)}, and the data "
                f"has {listing(x.shape for x in batch)}. Give the float file that was converted."
            )

    def run(self, batch: Sequence[Array], tensors: Sequence[Tensor]) -> Arrays:
        """Any of its tensors, for a batch of any size. The file's own batch is filled up by repeating the inputs."""
        self._require_own_inputs(batch)
        ports = self._network.inputs
        rows = ports[0].shape[0]
        count = len(batch[0])
        runs = []
        for start in range(0, count, rows):
            chosen = [x[start : start + rows] for x in batch]
            inputs = [np.resize(x, port.shape).astype(port.dtype) for x, port in zip(chosen, ports)]
            runs.append(self.run_once(inputs, tensors))
        joined = []
        for parts in zip(*runs):
            has_batch_axis = parts[0].shape[:1] == (rows,)
            joined.append((np.concatenate(parts) if has_batch_axis else np.stack(parts))[:count])
        return joined
