"""The folder of a conversion for a MAX7800x: one checkpoint serves both the model file and the description."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from bittrue import _describe
from bittrue.exporter.description.entries import NoFitError
from bittrue.files import InputError, MismatchError, PathLike, UnsupportedError, warn, write_folder
from bittrue.graph.model import Model
from bittrue.importer import weight_budget
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.convert import folder as files
from bittrue.importer.convert import source
from bittrue.importer.convert.assembly import identifier, width
from bittrue.importer.convert.converter import Converted
from bittrue.importer.convert.result import Conversion
from bittrue.layers.capture.captured import capture
from bittrue.layers.capture.graph_module import Call
from bittrue.layers.capture.tracing import tensors_in


@dataclass(frozen=True)
class Written:
    files: list[Path]  # the model file, the checkpoint and the samples
    description: Path | None = None
    options: list[str] = field(default_factory=list)
    command: str = ""
    obstacle: str = ""  # to a description, with what would help
    fits: bool = True


@dataclass(frozen=True)
class ChipConversion(Conversion):
    """Its `model` is a module of chip layers, in quantization-aware mode."""

    _constructors: dict[str, Call] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, converted: Converted) -> "ChipConversion":
        return cls(**vars(converted.result), _constructors=converted.constructors)

    def _contents(self, state: dict[str, Tensor], added: dict[str, Call]) -> tuple[dict[str, bytes], dict[str, Any]]:
        extras = {"clipping_method": "MAX_BIT_SHIFT", "device": self.device}
        checkpoint = {"arch": source.FACTORY, "epoch": 0, "extras": extras, "state_dict": state}
        text = source.model_file(self.model._graph, self._constructors, added, self.inputs, self.outputs)
        return {
            files.MODEL: files.sealed((text.rstrip() + "\n").encode()),
            files.CHECKPOINT: unpickle.to_bytes(checkpoint),
        }, checkpoint

    def _described(
        self, model: Model, state: dict[str, Tensor], sample: np.ndarray
    ) -> tuple[dict[str, bytes], list[str]]:
        """The generator takes a checkpoint's layers in order, so that is the description's, with any that it adds."""
        planned, placement = _describe.placed(model, shares_weights=False)
        theirs = _describe.checkpoint_of(planned, source.FACTORY, self.device)["state_dict"]
        ordered, calls = dict[str, Tensor](), dict[str, Call]()
        taken = {name.lower() for name in self._constructors}
        for name, x in planned.weights.items():
            own = name if f"{name}.op.weight" in state else identifier(f"{name}_identity", taken)
            if own != name:
                calls[own] = Call("ai8x.Conv2d", (len(x.weight), len(x.weight), 1), {"bias": False, **width(2)})
            entries = ((key.partition("."), value) for key, value in (state if own == name else theirs).items())
            ordered |= {f"{own}.{rest}": value for (layer, _, rest), value in entries if layer == name}
        contents, checkpoint = self._contents(ordered | state, calls)
        text = _describe.proven_text(model, planned, placement, checkpoint, sample, "convert")
        contents[files.DESCRIPTION] = files.sealed(text.rstrip().encode())
        if planned.input_shape != sample.shape:
            contents[files.GENERATOR_SAMPLE] = _describe.sample_bytes(sample.reshape(planned.input_shape))
        return contents, placement.options

    def write(self, folder: Path, example: Any) -> Written:
        files.require_free(folder, ())
        if not all(map(len, encoded := tensors_in(self.encode(example)))):
            raise InputError("the example is an empty batch. Give at least one input.")
        captured = capture(self.model, [tuple(x.shape[1:]) for x in encoded])
        state, samples = captured.module.state_dict(), files.sample_names(len(encoded))
        paths = [folder / name for name in (files.MODEL, files.CHECKPOINT, *samples)]
        try:
            contents, options = self._described(captured, state, encoded[0][0].numpy())
            sample = files.GENERATOR_SAMPLE if files.GENERATOR_SAMPLE in contents else samples[0]
            command = _describe.command(folder.resolve(), self.device, options, sample)
            written = Written(paths, folder / files.DESCRIPTION, options, command)
        except NoFitError as error:
            cause = f"the {self.device} cannot run this network, so no {files.DESCRIPTION} is written."
            written = Written(paths, obstacle=f"{cause} {error.subject}: {error.cause} {error.remedy}", fits=False)
        except (MismatchError, UnsupportedError) as error:
            written = Written(paths, obstacle=f"no {files.DESCRIPTION} is written: {error}")
        contents = contents if written.description else self._contents(state, {})[0]
        contents |= {name: _describe.sample_bytes(x[0].numpy()) for name, x in zip(samples, encoded)}
        contents |= {files.POLICY: weight_budget.policy_text(self.policy).encode()} if self.policy else {}
        if written.description:
            files.require_replaceable(written.description)
        if self.policy:
            weight_budget.require_replaceable(folder / files.POLICY)
        write_folder(folder, contents, drop=tuple(files.outdated(folder, contents)))
        return written

    def save(self, folder: PathLike, example: Any = None) -> list[Path]:
        """Write the model as it now is. Returns `model.py`, `quantized.pth.tar` and the example's samples.

        `network.yaml` is written beside them if the model fits the chip.
        """
        if example is None:
            raise InputError("there is no example. Give a batch of the float model's inputs, for the sample.")
        if not (written := self.write(Path(folder), example)).fits:
            warn(written.obstacle)
        return written.files
