"""The steps of a conversion that are particular to tflite-micro."""

import copy
from dataclasses import replace

from bittrue.conversion import folder
from bittrue.conversion.family import Job, TargetFamily, WeightRequest
from bittrue.conversion.float_graph.fusing import Fuser
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Input
from bittrue.conversion.from_torch.host_tail import TAIL_FUNCTIONS
from bittrue.conversion.from_torch.refusals import Advice
from bittrue.conversion.from_torch.trace_reader import ReadingRules
from bittrue.conversion.result import POOR_DECIBELS, Conversion
from bittrue.conversion.sensor.finding import FoundSensor
from bittrue.conversion.sensor.keeping import Approach, IntegerKeeper
from bittrue.conversion.tflite_micro import quantizing
from bittrue.conversion.tflite_micro.functions import rules as function_rules
from bittrue.conversion.tflite_micro.functions.decompositions import DECOMPOSITIONS
from bittrue.conversion.tflite_micro.functions.merging import merge_functions
from bittrue.conversion.tflite_micro.int16_forms import rewrite_for_int16
from bittrue.conversion.tflite_micro.nodes import builtin_kind
from bittrue.conversion.tflite_micro.rules import RULES
from bittrue.conversion.tflite_micro.sensor_integers import Int8IntegerKeeper
from bittrue.conversion.tflite_micro.sequences import reading as sequences
from bittrue.files import BittrueError, InputError, muted
from bittrue.targets.tflite_micro.target import MicroBuild

_ADVICE = {
    r"rrelu": "draws its slopes in training. Use the nn.LeakyReLU with their mean, which it is in evaluation.",
    r"sigmoid|tanh|[eu]lu|swish|shrink": "is an activation that bittrue does not know. Write out its formula.",
}
# The host computes these without rounding, where the file would need a table or has coarse steps.
_BETTER_ON_HOST = TAIL_FUNCTIONS & function_rules.RULES.keys()


class TFLiteMicroFamily(TargetFamily):
    keeps_qdq_scales = True
    type_of_tables = "GATHER_ND"

    def __init__(self, build: MicroBuild, portable: bool, activation_bits: int = 8) -> None:
        self.activation_bits = activation_bits
        self.build = build
        self.portable = portable
        advice = Advice(build.name, "bittrue does not write in int8", own_patterns=_ADVICE, takes_sequences=True)
        rules = sequences.with_sequence_rules(RULES)
        self.reading_rules = ReadingRules(
            build, rules, advice, _BETTER_ON_HOST, DECOMPOSITIONS | sequences.DECOMPOSITIONS
        )

    def file_names(self, input_count: int, weights: WeightRequest) -> list[str]:
        return [folder.TFLITE_MODEL]

    def check_request(self, weights: WeightRequest) -> None:
        if weights.max_bytes is not None or weights.policy is not None:
            raise InputError(
                f"a budget and a policy are for a MAX7800x, and the device is {self.build.name}. Leave them out. "
                "--weight-bits 4 halves the weights' size."
            )
        if isinstance(weights.bits, bool) or weights.bits not in (4, 8):
            raise InputError(
                f"weight_bits is {weights.bits!r}, and the weights of {self.build.name} have 4 or 8 bits. "
                "Choose one of these."
            )
        if weights.bits == 4 and self.activation_bits == 16:
            raise InputError(
                f"{self.build.name} has no kernels for 4-bit weights with 16-bit activations. Leave out --weight-bits "
                "or --activation-bits."
            )

    def rewrite(self, graph: FloatGraph) -> None:
        sequences.rewrite_ahead_of_fusing(graph)
        merge_functions(graph)
        Fuser(graph).run()
        sequences.rewrite_after_fusing(graph)
        if self.activation_bits == 16:
            rewrite_for_int16(graph)

    def integer_keeper(self, graph: FloatGraph, node: Input, sensor: FoundSensor, approach: Approach) -> IntegerKeeper:
        return Int8IntegerKeeper(graph, node, sensor, self.activation_bits)

    def quantize(self, job: Job) -> Conversion:
        return quantizing.quantize(job, self.portable, self.activation_bits)

    def cause_of_poor_outputs(self, result: Conversion, job: Job, poor_outputs: list[int]) -> str | None:
        last_kinds = [builtin_kind(job.graph.outputs[index].node) for index in poor_outputs]
        all_end_in_softmax = all(kind in ("SOFTMAX", "LOG_SOFTMAX") for kind in last_kinds)
        poor_layer_count = sum(ratio < POOR_DECIBELS for ratio in result.noise.values())
        if all_end_in_softmax and poor_layer_count <= len(poor_outputs):
            return "its kernel fixes the steps of a softmax. Leave it out of the model, and apply it on the host."
        if job.weights.bits == 4:
            return (
                "4-bit weights are too coarse without training. Leave out --weight-bits, or fine-tune the result, as "
                "docs/conversion.md shows."
            )
        return None

    def snr_with_more_bits(self, job: Job) -> list[float] | None:
        if self.activation_bits == 16 or job.weights.bits == 4:
            return None
        graph = copy.deepcopy(job.graph)
        try:
            with muted():  # any warning would be about a file that the user does not get
                rewrite_for_int16(graph)
                return quantizing.quantize(replace(job, graph=graph), portable=False, activation_bits=16).snr
        except BittrueError:
            return None
