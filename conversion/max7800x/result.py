"""The result of a conversion for a MAX7800x, and its folder. Its model file and description share a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion import folder as files
from bittrue.conversion.max7800x import model_file
from bittrue.conversion.max7800x.constructors import bit_arguments
from bittrue.conversion.noise_meter import checksum_of_weights
from bittrue.conversion.python_text import identifier
from bittrue.conversion.result import Conversion, WrittenFolder
from bittrue.exporter.description.errors import NoFitError
from bittrue.files import InputError, MismatchError, PathLike, UnsupportedError, warn
from bittrue.files.outputs import UNFORCED, Overwrite
from bittrue.graph.conversion_record import ConversionRecord
from bittrue.graph.model import Model
from bittrue.importer import conversion_record, weight_budget
from bittrue.importer.checkpoint import unpickle
from bittrue.layers.capture.captured import capture
from bittrue.layers.capture.graph_module import Call
from bittrue.layers.capture.tracing import tensors_in
from bittrue.simulator.describe import describing

State = dict[str, Tensor]


def _entries_of(layer: str, state: State, renamed_to: str | None = None) -> State:
    """The part of a state that belongs to one layer."""
    prefix = f"{layer}."
    return {f"{renamed_to or layer}.{key.removeprefix(prefix)}": state[key] for key in state if key.startswith(prefix)}


def _unquantized(layer: str, quantized: State) -> State:
    """The float state of a layer without a bias, from which quantizing gives the same integers again."""
    state = _entries_of(layer, quantized)
    exponent = state[f"{layer}.output_shift"] - (state[f"{layer}.weight_bits"] - 1)
    integers = state[f"{layer}.op.weight"]
    # A weight of exactly 1 would get the next lower shift and saturate. A quarter step more is rounded away again.
    state[f"{layer}.op.weight"] = (integers + integers.sign() / 4) * 2.0**exponent
    state[f"{layer}.adjust_output_shift"] = torch.ones(1)
    return state


@dataclass(frozen=True)
class ChipFolder(WrittenFolder):
    """Its `notes` are those that `bittrue describe` prints."""

    description: Path | None = None  # None if `obstacle` prevented it
    options: list[str] = field(default_factory=list)  # that the vendor's generator needs for the description

    def to_json(self) -> dict[str, Any]:
        description = None if self.description is None else str(self.description)
        return {**super().to_json(), "description": description, "options": self.options}


@dataclass(frozen=True)
class ChipConversion(Conversion):
    """Its `model` is a module of chip layers, in quantization-aware mode."""

    calibration_example: tuple[Tensor, ...] = field(default=(), repr=False)  # one of the calibration inputs
    _constructors: dict[str, Call] = field(default_factory=dict, repr=False)  # of the layers, by name
    _advice: list[str] = field(default_factory=list, repr=False)  # in terms of the float model, if it does not fit
    _checksum_as_converted: str = field(default="", repr=False)
    _policy_file: Path | None = field(default=None, repr=False)  # an input, which may lie in the folder to be written

    def __post_init__(self) -> None:
        # Exports and descriptions of the module then read its data as those of the saved model file do.
        conversion_record.attach(self.model, self._record())

    def _record(self) -> ConversionRecord:
        return ConversionRecord.of_encoding(self.calibration_kind, self.encoding)

    def without_tails(self) -> "ChipConversion":
        without_tails = replace(self, encoding=self.encoding.without_host())
        conversion_record.attach(self.model, self._record())  # the two share the module, which keeps its tails
        return without_tails

    @property
    def device_in_words(self) -> str:
        return f"the {self.device}"

    def _is_fine_tuned(self) -> bool:
        return checksum_of_weights(self.model) != self._checksum_as_converted

    def _quantized_checkpoint(self, quantized: State) -> dict[str, Any]:
        extras = {"clipping_method": "MAX_BIT_SHIFT", "device": self.device}
        return {"arch": model_file.FACTORY, "epoch": 0, "extras": extras, "state_dict": quantized}

    def _qat_checkpoint(self, quantized: State, identities: dict[str, Call]) -> dict[str, Any]:
        """The float weights, in the order of the quantized ones. The model file has the identities too."""
        state = {key: value.detach().cpu().clone() for key, value in self.model.state_dict().items()}
        for name in identities:
            state |= _unquantized(name, quantized)
        ordered = {key: state[key] for key in quantized if key in state} | state
        return {"arch": model_file.FACTORY, "epoch": 0, "extras": {"device": self.device}, "state_dict": ordered}

    def _model_files(self, quantized: State, identities: dict[str, Call]) -> dict[str, bytes]:
        """The model file and both checkpoints. `identities` are the layers that only the description needs."""
        # The generator takes weights by position, so a model that is trained on must save them in this order again.
        # The layers with weights are therefore declared in that order, and the others keep their places.
        constructors = self._constructors | identities
        with_weights = [key.removesuffix(".op.weight") for key in quantized if key.endswith(".op.weight")]
        next_with_weights = iter(with_weights)
        names = [next(next_with_weights) if name in with_weights else name for name in constructors]
        text = model_file.source_text(self, {name: constructors[name] for name in names}, identities)
        return {
            files.MODEL: (text.rstrip() + "\n").encode(),
            files.CHECKPOINT: unpickle.to_bytes(self._quantized_checkpoint(quantized)),
            files.QAT_CHECKPOINT: unpickle.to_bytes(self._qat_checkpoint(quantized, identities)),
        }

    def _in_order_of_description(
        self, quantized: State, described: State, weights: Mapping[str, Any]
    ) -> tuple[State, dict[str, Call]]:
        """The state in the order of the description's `weights`, and a constructor for each layer that it adds.

        `described` is the description's own state, from which those added layers are taken.
        """
        ordered: State = {}
        identities: dict[str, Call] = {}
        taken_names = {name.lower() for name in self._constructors}
        for name, parameters in weights.items():
            if f"{name}.op.weight" in quantized:
                ordered |= _entries_of(name, quantized)
                continue
            identity = identifier(f"{name}_identity", taken_names)
            channels = len(parameters.weight)
            identities[identity] = Call("ai8x.Conv2d", (channels, channels, 1), {"bias": False, **bit_arguments(2)})
            ordered |= _entries_of(name, described, renamed_to=identity)
        return ordered | quantized, identities

    def _files_with_description(
        self, model: Model, quantized: State, sample: np.ndarray
    ) -> tuple[dict[str, bytes], list[str], list[str]]:
        """The files, the options that the generator needs, and the notes on the description."""
        planned, placement = describing.placed(model, shares_weights=False)
        described = describing.checkpoint_of(planned, model_file.FACTORY, self.device)["state_dict"]
        ordered, identities = self._in_order_of_description(quantized, described, planned.weights)
        contents = self._model_files(ordered, identities)
        model = replace(model, conversion=self._record())
        checkpoint = self._quantized_checkpoint(ordered)
        text = describing.proven_text(model, planned, placement, checkpoint, sample, "convert")
        contents[files.DESCRIPTION] = text.encode()
        if planned.input_shape != sample.shape:
            contents[files.GENERATOR_SAMPLE] = describing.sample_bytes(sample.reshape(planned.input_shape))
        return contents, placement.options, describing.notes_on(planned, placement)

    def write(self, folder: Path, example: Any, overwrite: Overwrite = UNFORCED) -> ChipFolder:
        batches = tensors_in(self.encode(example))
        if any(len(batch) == 0 for batch in batches):
            raise InputError("the example is an empty batch. Give at least one input.")
        samples = dict(zip(files.sample_names(len(batches)), (batch[0].numpy() for batch in batches)))
        first_sample = next(iter(samples))
        captured = capture(self.model, [sample.shape for sample in samples.values()])
        quantized = captured.module.state_dict()
        paths = [folder / name for name in (files.MODEL, files.CHECKPOINT, *samples)]
        written = ChipFolder(paths)

        try:
            contents, options, notes = self._files_with_description(captured, quantized, samples[first_sample])
            generator_sample = files.GENERATOR_SAMPLE if files.GENERATOR_SAMPLE in contents else first_sample
            command = describing.command(folder.resolve(), self.device, options, generator_sample)
            written = replace(
                written, description=folder / files.DESCRIPTION, options=options, command=command, notes=notes
            )
        except NoFitError as error:
            obstacle = (
                f"the {self.device} cannot run this network, so no {files.DESCRIPTION} is written. "
                f"{error.subject}: {error.cause} {error.remedy}"
            )
            written = replace(written, obstacle="\n".join([obstacle, *self._advice]), fits=False)
        except (MismatchError, UnsupportedError) as error:
            written = replace(written, obstacle=f"no {files.DESCRIPTION} is written: {error}")
        if written.description is None:
            contents = self._model_files(quantized, identities={})

        contents |= {name: describing.sample_bytes(sample) for name, sample in samples.items()}
        if self.policy:
            contents[files.POLICY] = weight_budget.policy_text(self.policy).encode()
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
