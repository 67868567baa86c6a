"""The names of the metadata entries that bittrue writes into TFLite files."""

# Of an export of a chip's model, as JSON: its device, its layout, and the tensor of each layer.
CHIP_EXPORT_ENTRY = "bittrue"

# Of a file that `convert` wrote, as JSON: the order of each input's and output's axes, and the calls left to the host.
CONVERSION_ENTRY = "bittrue.conversion"

# Of a file that `convert` wrote from a quantized ONNX file: see `source_record.py`.
SOURCE_ENTRY = "bittrue.source"

# The build of tflite-micro that the file was converted or exported for.
DEVICE_ENTRY = "bittrue.device"

# An export of a TFLite model leaves out the operators that only work out a shape. This JSON list has the index that
# each remaining operator had, so that the layers keep their names.
INDICES_ENTRY = "bittrue.operator_indices"
