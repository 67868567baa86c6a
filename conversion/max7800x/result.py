"""The folder of a conversion for a MAX7800x: one checkpoint serves both the model file and the description."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.conversion import folder as files
from bittrue.conversion.max7800x import model_file as source
from bittrue.conversion.max7800x.assembly import width
from bittrue.conversion.max7800x.quantizing import Converted
from bittrue.conversion.python_text import identifier
from bittrue.conversion.result import Conversion, WrittenFolder
from bittrue.exporter.description.errors import NoFitError
from bittrue.files import InputError, MismatchError, PathLike, UnsupportedError, warn
from bittrue.files.outputs import UNFORCED, Overwrite
from bittrue.graph.model import Model
from bittrue.importer import conversion_record, weight_budget
from bittrue.importer.checkpoint import unpickle
from bittrue.layers.capture.captured import capture
from bittrue.layers.capture.graph_module import Call
from bittrue.layers.capture.tracing import tensors_in
from bittrue.simulator.describe import describing


class _Described(NamedTuple):
    contents: dict[str, bytes]
    options: list[str]
    notes: list[str]


def _checksum_of_weights(model: nn.Module) -> str:
    checksum = hashlib.sha256()
    for value in model.state_dict().values():
        checksum.update(value.detach().cpu().double().numpy().tobytes())
    return checksum.hexdigest()


def _trained_form(layer: str, quantized: dict[str, Tensor]) -> dict[str, Tensor]:
    """The float weights of a layer without a bias, from which quantizing gives these integers again."""
    state = {key: value for key, value in quantized.items() if key.startswith(f"{layer}.")}
    exponent = state[f"{layer}.output_shift"] - (state[f"{layer}.weight_bits"] - 1)
    integers = state[f"{layer}.op.weight"]
    # A weight of exactly 1 would get the next lower shift and saturate. A quarter step more rounds away again.
    state[f"{layer}.op.weight"] = (integers + integers.sign() / 4) * 2.0**exponent
    state[f"{layer}.adjust_output_shift"] = torch.ones(1)
    return state


@dataclass(frozen=True)
class ChipConversion(Conversion):
    """Its `model` is a module of chip layers, in quantization-aware mode."""

    _constructors: dict[str, Call] = field(default_factory=dict, repr=False)
    _checksum_as_converted: str = field(default="", repr=False)
    _policy_file: Path | None = field(default=None, repr=False)  # an input, which may lie in the folder to be written

    @classmethod
    def of(cls, converted: Converted, policy: Mapping[str, Any] | PathLike | None = None) -> "ChipConversion":
        """`policy` is the one that the conversion was given."""
        return cls(
            **vars(converted.result),
            _constructors=converted.constructors,
            _checksum_as_converted=_checksum_of_weights(converted.result.model),
            _policy_file=None if policy is None or isinstance(policy, Mapping) else Path(policy).absolute(),
        )

    def _is_fine_tuned(self) -> bool:
        return _checksum_of_weights(self.model) != self._checksum_as_converted

    def _qat_checkpoint(self, added: dict[str, Call], quantized: dict[str, Tensor]) -> bytes:
        """The float weights. A layer that only the description needs is there too, since the model file has it."""
        state = {key: value.detach().cpu().clone() for key, value in self.model.state_dict().items()}
        for name in added:
            state |= _trained_form(name, quantized)
        ordered = {key: state[key] for key in quantized if key in state} | state  # as the generator takes them
        checkpoint = {"arch": source.FACTORY, "epoch": 0, "extras": {"device": self.device}, "state_dict": ordered}
        return unpickle.to_bytes(checkpoint)

    def _contents(self, state: dict[str, Tensor], added: dict[str, Call]) -> tuple[dict[str, bytes], dict[str, Any]]:
        extras: dict[str, Any] = {"clipping_method": "MAX_BIT_SHIFT", "device": self.device}
        if self._is_fine_tuned():
            extras[files.FINE_TUNED] = True
        checkpoint = {"arch": source.FACTORY, "epoch": 0, "extras": extras, "state_dict": state}
        # The generator takes weights by position, so a model that is trained on must save them in this order again.
        calls = self._constructors | added
        with_weights = [key.removesuffix(".op.weight") for key in state if key.endswith(".op.weight")]
        in_order = iter(with_weights)
        names = [next(in_order) if name in with_weights else name for name in calls]
        constructors = {name: calls[name] for name in names}
        text = source.model_file(
            self.model._graph, self.device, constructors, added, self.inputs, self.outputs, self.calibration_kind
        )
        return {
            files.MODEL: (text.rstrip() + "\n").encode(),
            files.CHECKPOINT: unpickle.to_bytes(checkpoint),
            files.QAT_CHECKPOINT: self._qat_checkpoint(added, state),
        }, checkpoint

    def _described(self, model: Model, state: dict[str, Tensor], sample: np.ndarray) -> _Described:
        """The generator takes a checkpoint's layers in order, so that is the description's, with any that it adds."""
        planned, placement = describing.placed(model, shares_weights=False)
        theirs = describing.checkpoint_of(planned, source.FACTORY, self.device)["state_dict"]
        ordered, calls = dict[str, Tensor](), dict[str, Call]()
        taken = {name.lower() for name in self._constructors}
        for name, x in planned.weights.items():
            own = name if f"{name}.op.weight" in state else identifier(f"{name}_identity", taken)
            if own != name:
                calls[own] = Call("ai8x.Conv2d", (len(x.weight), len(x.weight), 1), {"bias": False, **width(2)})
            entries = ((key.partition("."), value) for key, value in (state if own == name else theirs).items())
            ordered |= {f"{own}.{rest}": value for (layer, _, rest), value in entries if layer == name}
        contents, checkpoint = self._contents(ordered | state, calls)
        model = replace(model, conversion=conversion_record.of_model_file(contents[files.MODEL]))
        text = describing.proven_text(model, planned, placement, checkpoint, sample, "convert")
        contents[files.DESCRIPTION] = text.encode()
        if planned.input_shape != sample.shape:
            contents[files.GENERATOR_SAMPLE] = describing.sample_bytes(sample.reshape(planned.input_shape))
        return _Described(contents, placement.options, describing.notes_on(planned, placement))

    def write(self, folder: Path, example: Any, overwrite: Overwrite = UNFORCED) -> WrittenFolder:
        if not all(map(len, encoded := tensors_in(self.encode(example)))):
            raise InputError("the example is an empty batch. Give at least one input.")
        captured = capture(self.model, [tuple(x.shape[1:]) for x in encoded])
        state, samples = captured.module.state_dict(), files.sample_names(len(encoded))
        paths = [folder / name for name in (files.MODEL, files.CHECKPOINT, *samples)]
        try:
            contents, options, notes = self._described(captured, state, encoded[0][0].numpy())
            sample = files.GENERATOR_SAMPLE if files.GENERATOR_SAMPLE in contents else samples[0]
            command = describing.command(folder.resolve(), self.device, options, sample)
            written = WrittenFolder(paths, folder / files.DESCRIPTION, options, command, notes=notes)
        except NoFitError as error:
            cause = f"the {self.device} cannot run this network, so no {files.DESCRIPTION} is written."
            written = WrittenFolder(
                paths, obstacle=f"{cause} {error.subject}: {error.cause} {error.remedy}", fits=False
            )
        except (MismatchError, UnsupportedError) as error:
            written = WrittenFolder(paths, obstacle=f"no {files.DESCRIPTION} is written: {error}")
        contents = contents if written.description else self._contents(state, {})[0]
        contents |= {name: describing.sample_bytes(x[0].numpy()) for name, x in zip(samples, encoded)}
        contents |= {files.POLICY: weight_budget.policy_text(self.policy).encode()} if self.policy else {}
        fine_tuned = (files.CHECKPOINT, files.QAT_CHECKPOINT) if self._is_fine_tuned() else ()
        files.FOLDER.write(folder, contents, overwrite, fine_tuned)
        return written

    def save(self, folder: PathLike, example: Any = None, *, force: bool = False) -> list[Path]:
        """Write the model as it now is. Returns `model.py`, `quantized.pth.tar` and the example's samples.

        Beside them go `qat.pth.tar`, to train on from, and `network.yaml` if the model fits the chip. Only an earlier
        conversion that nobody has changed or fine-tuned is replaced, unless `force` is set.
        """
        if example is None:
            raise InputError("there is no example. Give a batch of the float model's inputs, for the sample.")
        written = self.write(Path(folder), example, Overwrite(force).protecting(self._policy_file))
        if not written.fits:
            warn(written.obstacle)
        return written.files
