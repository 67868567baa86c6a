"""The steps of a conversion that are particular to a MAX7800x."""

from bittrue.conversion import folder
from bittrue.conversion.family import Job, TargetFamily, WeightRequest
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Input
from bittrue.conversion.from_torch.refusals import Advice
from bittrue.conversion.from_torch.trace_reader import ReadingRules
from bittrue.conversion.max7800x import quantizing
from bittrue.conversion.max7800x.rewriting import fusing, glue_removal
from bittrue.conversion.max7800x.rewriting.sensor_integers import ChipIntegerKeeper
from bittrue.conversion.max7800x.rules.table import RULES
from bittrue.conversion.result import Conversion
from bittrue.conversion.sensor.finding import FoundSensor
from bittrue.conversion.sensor.keeping import Approach, IntegerKeeper
from bittrue.files import InputError, UnsupportedError, in_words
from bittrue.importer import weight_budget
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.targets.max7800x.devices import WIDTHS, Device


class Max7800xFamily(TargetFamily):
    keeps_qdq_scales = False  # the chip has no zero points. `scaling/learned.py` keeps what it can after all

    def __init__(self, device: Device) -> None:
        self.device = device
        advice = Advice(target_name=f"the {device.name}", unknown_call="has no exact form on the chip")
        self.reading_rules = ReadingRules(device, RULES, advice)

    def file_names(self, input_count: int, weights: WeightRequest) -> list[str]:
        names = [folder.MODEL, folder.CHECKPOINT, folder.QAT_CHECKPOINT, folder.DESCRIPTION, folder.GENERATOR_SAMPLE]
        names += folder.sample_names(input_count)
        if weights.max_bytes is not None:
            names.append(folder.POLICY)
        return names

    def check_request(self, weights: WeightRequest) -> None:
        if isinstance(weights.bits, bool) or weights.bits not in WIDTHS:
            raise InputError(
                f"weight_bits is {weights.bits!r}, and the chip has {in_words(WIDTHS)}. Choose one of these."
            )
        if weights.policy is not None and (weights.bits != 8 or weights.max_bytes is not None):
            raise InputError("a policy says each layer's bits already. Leave out --weight-bits and --max-weight-bytes.")
        if weights.max_bytes is not None:
            weight_budget.require_budget(weights.max_bytes)
        if not self.device.linear:
            raise UnsupportedError(
                f"the {self.device.name} lacks layers that conversion needs. Use the MAX78000 or the MAX78002."
            )

    def rewrite(self, graph: FloatGraph) -> None:
        fusing.fold_transpositions_into_inputs(graph)
        fusing.ChipFuser(graph).run()
        glue_removal.remove_glue(graph, self.device)

    def integer_keeper(self, graph: FloatGraph, node: Input, sensor: FoundSensor, approach: Approach) -> IntegerKeeper:
        return ChipIntegerKeeper(graph, node, sensor, approach)

    def fits(self, job: Job) -> bool:
        return quantizing.has_placement(job, self.device)

    def quantize(self, job: Job) -> Conversion:
        return quantizing.quantize(job, self.device)

    def cause_of_poor_outputs(self, result: Conversion, job: Job, poor_outputs: list[int]) -> str | None:
        layers = [layer for layer in result.model.children() if isinstance(layer, QuantizationAwareModule)]
        fewest_bits = min((layer.bits for layer in layers if layer.op is not None), default=8)
        if fewest_bits == 8:
            return None
        return (
            f"{fewest_bits}-bit weights are too coarse without training. Allow more bits or a larger budget, or "
            "fine-tune the result, as docs/conversion.md shows."
        )
