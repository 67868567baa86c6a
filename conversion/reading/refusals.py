"""What to say about the parts of a model that the target cannot compute."""

import re
from collections.abc import Mapping

from torch import nn

from bittrue.files import UnsupportedError
from bittrue.graph.target import Target
from bittrue.layers.base import label
from bittrue.targets.max7800x.devices import Device
from bittrue.targets.tflite_micro.target import MicroBuild

ACTIVATION = "is no activation of the chip's, which has ReLU and Abs. Use ReLU and train again, or put it last."
# Matched against the name of a function or of a module's class, in lower case and without underscores
_ADVICE = {
    r"lstm|gru|rnn": "is recurrent, and no state is kept. Use Conv1d layers with dilation, and train again.",
    r"attention|transformer": "is attention, which multiplies activations together. Use convolutions, and train again.",
    r"embedding": "looks values up in a table. Do that on the host, and give the model the vectors as its input.",
    r"(layer|group|instance|rms|localresponse)norm": (
        "normalizes by each input's own statistics. Use batch normalization, which is folded, and train again."
    ),
    r"3d": "works in three dimensions, and only one or two are converted. Take the depth as channels.",
    r"interpolate|upsample|gridsample": "interpolates. Use mode='nearest', or ConvTranspose2d with stride 2.",
    r"dropout": "drops values in evaluation mode too. Pass training=self.training.",
    r"softmax|normalize": "is left to the host only at the very end. Make it the last step, or drop it.",
    r"sigmoid|tanh|[eu]lu|silu|glu|swish|mish|softplus|softsign|shrink": ACTIVATION,
    r"^(bmm|einsum|bilinear)": "multiplies activations together, and a layer's weights are fixed. Use nn.Linear.",
    r"throughaview|setitem": "writes into part of a tensor. Compute a new one, with torch.cat or with inplace=False.",
}
_STANDARD = {
    r"[eu]lu$|glu|mish|softplus|softsign|shrink|erf": (
        "is no activation that bittrue has in int8. Use ReLU, ReLU6, leaky ReLU, SiLU or hardswish, and train again."
    ),
    **_ADVICE,
}
MIXES_BATCH = "moves values along the batch axis. Keep that axis first, and treat each input alone."
ESCAPES = "and a converted model takes one path for every input. Remove that."


def advice_for(function: str, target: Target) -> str:
    word, table = (
        function.lower().replace("_", "").replace(" ", ""),
        _STANDARD if isinstance(target, MicroBuild) else _ADVICE,
    )
    lack = "bittrue does not write in int8" if isinstance(target, MicroBuild) else "has no exact form on the chip"
    fallback = f"calls '{function}', which {lack}. Do it on the host, before or after the model."
    return next((text for pattern, text in table.items() if re.search(pattern, word)), fallback)


def by_class(model: nn.Module, target: Target) -> dict[str, str]:
    """The modules that are refused whatever their input, for a model that cannot be run on a batch of floats."""
    kinds = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Embedding, nn.EmbeddingBag)
    return {
        f"{label(path)} (nn.{type(module).__name__})": advice_for(
            next(k.__name__ for k in kinds if isinstance(module, k)), target
        )
        for path, module in model.named_modules()
        if isinstance(module, kinds)
    }


def title(model: nn.Module) -> str:
    """An ONNX file goes by its own name."""
    return getattr(model, "file_name", type(model).__name__)


def refuse(model: nn.Module, target: Target, problems: Mapping[str, str]) -> UnsupportedError:
    lines = "".join(f"\n  {origin}: {text}" for origin, text in problems.items())
    return UnsupportedError(
        f"{title(model)} cannot be converted for {'the ' * (isinstance(target, Device))}{target.name}:{lines}"
    )
