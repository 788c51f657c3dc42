"""The benchmarks' output. Unlike `harness`, this needs none of the test tools."""

import json
from typing import Any

import numpy as np


def report_result(name: str, **metrics: Any) -> None:
    """Print one JSON line, with floats rounded."""
    floats = {key: float(value) for key, value in metrics.items() if isinstance(value, float | np.floating)}
    rounded = {key: round(value, 4 if abs(value) < 1 else 2) for key, value in floats.items()}
    print(json.dumps({"measure": name, **metrics, **rounded}), flush=True)
