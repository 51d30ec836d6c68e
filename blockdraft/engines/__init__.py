"""Engines encode sources and score token trees, each on a cache of its own. `base.py` has the interface."""

import os

# Importing ONNX Runtime would start a telemetry thread, for which a forked child waits for ever at exit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
