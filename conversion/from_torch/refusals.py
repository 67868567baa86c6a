"""What to say about the parts of a model that the target cannot compute."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn

from bittrue.conversion.from_torch.annotations import NamedModule
from bittrue.files import UnsupportedError
from bittrue.layers.base import label

_NO_SUCH_ACTIVATION = (
    "is no activation of the chip's, which has ReLU and Abs. Use ReLU and train again. The host can apply it after "
    "the last layer, to a whole output or to slices that torch.cat joins, if only arithmetic with numbers follows."
)
_OWN_STATISTICS = "normalizes by each input's own statistics. Use batch normalization, which is folded, and train again"
OR_TFLITE_MICRO = "or convert it for a CPU, with --device tflite-micro"
# Matched against the name of a function or of a module's class, in lower case and without underscores
_SEQUENCE_PATTERNS = {
    r"lstm|gru|rnn": (
        f"is recurrent, and no state is kept. Use Conv1d layers with dilation, and train again; {OR_TFLITE_MICRO}."
    ),
    r"attention|transformer": (
        f"is attention, which multiplies activations together. Use convolutions, and train again; {OR_TFLITE_MICRO}."
    ),
    r"embedding": (
        f"looks values up in a table. Do that on the host, and give the model the vectors as its input; "
        f"{OR_TFLITE_MICRO}."
    ),
    r"(layer|group|instance|rms|localresponse)norm": f"{_OWN_STATISTICS}; {OR_TFLITE_MICRO}.",
    r"^(bmm|baddbmm|einsum)": (
        f"multiplies activations together, and a layer's weights are fixed. Use nn.Linear; {OR_TFLITE_MICRO}."
    ),
}
_SHARED_PATTERNS = {
    r"3d": "works in three dimensions, and only one or two are converted. Take the depth as channels.",
    r"interpolate|upsample|gridsample": "interpolates. Use mode='nearest', or ConvTranspose2d with stride 2.",
    r"dropout": "drops values in evaluation mode too. Pass training=self.training.",
    r"softmax|normalize": "is left to the host only at the very end. Make it the last step, or drop it.",
    r"sigmoid|tanh|[eu]lu|silu|glu|swish|mish|softplus|softsign|shrink": _NO_SUCH_ACTIVATION,
    r"^bilinear": "multiplies activations together, and a layer's weights are fixed. Use nn.Linear.",
    r"throughaview|setitem": "writes into part of a tensor. Compute a new one, with torch.cat or with inplace=False.",
}


@dataclass(frozen=True)
class Advice:
    """How one target's refusals are worded."""

    target_name: str  # as it stands in a sentence
    unknown_call: str  # completes "calls 'f', which ..."
    own_patterns: Mapping[str, str] = field(default_factory=dict)  # tried ahead of those that all targets share
    # Whether recurrent layers, attention, normalizations and embeddings convert, with the batch on any axis
    takes_sequences: bool = False

    def about(self, function: str) -> str:
        """The cause and the remedy, for a function or a class of modules that has no rule."""
        word = function.lower().replace("_", "").replace(" ", "")
        of_sequences = {} if self.takes_sequences else _SEQUENCE_PATTERNS
        for pattern, text in {**self.own_patterns, **of_sequences, **_SHARED_PATTERNS}.items():
            if re.search(pattern, word):
                return text
        return f"calls '{function}', which {self.unknown_call}. Do it on the host, before or after the model."


def by_class(model: nn.Module, advice: Advice) -> dict[str, str]:
    """The modules that are refused whatever their input, for a model that cannot be run on a batch of floats."""
    problems: dict[str, str] = {}
    if advice.takes_sequences:
        return problems
    for path, module in model.named_modules():
        for kind in (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag):
            if isinstance(module, kind):
                problems[f"{label(path)} (nn.{type(module).__name__})"] = advice.about(kind.__name__)
    return problems


def title(model: nn.Module) -> str:
    """What messages call the model."""
    return model.display_name if isinstance(model, NamedModule) else type(model).__name__


def refuse(model: nn.Module, advice: Advice, problems: Mapping[str, str]) -> UnsupportedError:
    """One error for all the problems, which are given by their origin."""
    lines = "".join(f"\n  {origin}: {text}" for origin, text in problems.items())
    return UnsupportedError(f"{title(model)} cannot be converted for {advice.target_name}:{lines}")
