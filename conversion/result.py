"""What a conversion returns: the integer model with its encodings, and an account of the folder that it wrote."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bittrue.conversion.encoding import decoded_tensor
from bittrue.conversion.noise_meter import NoiseMeter
from bittrue.files import PathLike
from bittrue.files.outputs import Overwrite
from bittrue.graph.conversion_record import CalibrationKind
from bittrue.graph.encoding import Encoding, HostCall, InputEncoding, OutputDecoding, stored
from bittrue.layers.capture.tracing import tensors_in

POOR_DECIBELS = 15  # an output with a lower signal-to-noise ratio is mostly noise


@dataclass(frozen=True)
class WrittenFolder:
    """What `Conversion.write` wrote, and what the user should be told about it."""

    files: list[Path]  # the TFLite file; or the model file, the checkpoint and the samples
    command: str = ""  # the command that runs the vendor's generator, for a target that has one
    obstacle: str = ""  # why a file is missing from the folder, and what would help
    fits: bool = True
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {"files": [str(path) for path in self.files], "notes": self.notes, "fits": self.fits}


@dataclass(frozen=True)
class Conversion:
    """A float model as an integer one, and the way between its numbers and the chip's."""

    model: Any = field(repr=False)
    device: str
    encoding: Encoding
    rewrites: list[str]
    meter: NoiseMeter = field(repr=False, compare=False)
    types: dict[str, str] = field(default_factory=dict, repr=False)  # of the layers
    policy: dict[str, Any] | None = None  # with the bits that a budget chose
    calibration_kind: CalibrationKind | None = None  # None if there was no calibration
    units: tuple[int, ...] = field(default=(), repr=False)  # for each output, what 1 in training is in simulate mode

    @property
    def inputs(self) -> tuple[InputEncoding, ...]:
        return self.encoding.inputs

    @property
    def outputs(self) -> tuple[OutputDecoding, ...]:
        return self.encoding.outputs

    @property
    def noise(self) -> dict[str, float]:
        """Each layer's signal-to-noise ratio in dB, with the noise of all before it. It follows any fine-tuning."""
        return self.meter.read(self).layers

    @property
    def snr(self) -> list[float]:
        """The same for each output, before the host's part."""
        return self.meter.read(self).outputs

    @property
    def device_in_words(self) -> str:
        """The device's name as it stands in a sentence."""
        return self.device

    def encode(self, *inputs: Any) -> Any:
        """A batch of the float model's input as an int8 tensor. A tuple stands for several, and gives a tuple."""
        encoded = self.encoding.encode(*inputs)
        return tuple(map(torch.from_numpy, encoded)) if isinstance(encoded, tuple) else torch.from_numpy(encoded)

    def decode(self, outputs: Any) -> list[Any]:
        """The list that `Simulator.run` returns, as the float model's outputs: arrays, or tensors for tensors."""
        return [
            decoded_tensor(decoding, y) if isinstance(y, Tensor) else decoding(y)
            for decoding, y in zip(self.outputs, self.encoding.as_list(outputs))
        ]

    def predict(self, *inputs: Any) -> list[Tensor]:
        """`encode`, the model and `decode` in one. It has gradients, for fine-tuning."""
        torch_device = next(self.model.parameters()).device
        encoded = tensors_in(self.encode(*inputs))
        normalized = [x.to(torch_device) / 128 for x in encoded]  # chip layers in training take -1..1
        outputs = tensors_in(self.model(*normalized))
        return self.decode([y * unit for y, unit in zip(outputs, self.units)])

    def without_tails(self) -> "Conversion":
        """The same conversion, but its `decode` stops ahead of the calls that are left to the host."""
        return replace(self, encoding=self.encoding.without_host())

    def write(self, folder: Path, example: Any, overwrite: Overwrite) -> WrittenFolder:
        """Like `save`, but it tells all that was written, and warns of nothing."""
        raise NotImplementedError

    def save(self, folder: PathLike, example: Any = None, *, force: bool = False) -> list[Path]:
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        def finite(ratio: float) -> float | None:
            return ratio if math.isfinite(ratio) else None

        return {
            "device": self.device,
            "inputs": [
                {
                    "shape": list(x.shape),
                    "scale": x.scale,
                    "offset": x.offset,
                    "layout": list(map(str, x.layout)),
                    "sensor": stored.store_sensor(x.sensor),
                }
                for x in self.inputs
            ],
            "outputs": [
                {
                    "scale": y.scale,
                    "zero_point": y.zero_point,
                    "raw_scales": dict(y.raw_scales),
                    "layout": list(map(str, y.layout)),
                    "host": [
                        step.name if isinstance(step, HostCall) and not step.part else str(step) for step in y.host
                    ],
                    "snr_db": finite(ratio),
                }
                for y, ratio in zip(self.outputs, self.snr)
            ],
            "encoding": self.encoding.to_json(),
            "layers": [{"name": name, "type": self.types[name], "snr_db": finite(x)} for name, x in self.noise.items()],
            "policy": self.policy,
            "rewrites": self.rewrites,
        }
