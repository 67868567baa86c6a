"""ONNX Runtime sessions, set up for exact and orderly work."""

import os
from typing import Any

import onnx
import onnxruntime

# `import bittrue` sets the variable. That is too late for a running runtime, and some Windows builds ignore it.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    onnxruntime.disable_telemetry_events()


def session_options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors are raised anyway
    # Idle threads otherwise spin on, and slow whatever runs next by up to half.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def session(model: onnx.ModelProto, threads: int, optimize: bool = True) -> Any:
    options = session_options(threads)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
