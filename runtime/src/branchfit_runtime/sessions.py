"""ONNX Runtime's sessions."""

import os
from collections.abc import Callable
from typing import Any

_FATAL_ERRORS_ONLY = 4


def open_session(
    model: bytes, threads: int | None, as_written: bool = False, adjust: Callable[[Any], None] | None = None
) -> Any:
    """On the CPU. `as_written` turns the graph's optimisations off, and `adjust` may change any other option."""
    # ONNX Runtime would otherwise report its use to Microsoft. It reads the variable as it is imported.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = _FATAL_ERRORS_ONLY
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if adjust:
        adjust(options)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"], enable_fallback=False)
