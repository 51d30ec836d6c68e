"""Building and running engines with `tensorrt` or `tensorrt-rtx`, which share one API."""
