"""Storing a layer's weights once, however often the layer is called."""

from dataclasses import replace

from bittrue.files.tflite.model import Network, Tensor


def with_shared_weights(network: Network) -> Network:
    """Equal constants share their bytes in any file. Here they become one tensor if they have a scale for each channel.

    Those scales take 12 bytes each, which for a cell in a loop would be many times its weights.
    """
    first_of_content: dict[object, Tensor] = {}
    replacements: dict[Tensor | None, Tensor] = {}
    for tensor in network.tensors:
        if tensor.data is not None and len(tensor.scales) > 1:
            content = (
                tensor.dtype,
                tensor.shape,
                tensor.quantized_axis,
                tensor.scales.tobytes(),
                tensor.data.tobytes(),
            )
            replacements[tensor] = first_of_content.setdefault(content, tensor)
    operators = [
        replace(operator, inputs=tuple(replacements.get(tensor, tensor) for tensor in operator.inputs))
        for operator in network.operators
    ]
    tensors = [tensor for tensor in network.tensors if replacements.get(tensor, tensor) is tensor]
    return replace(network, tensors=tensors, operators=operators)
