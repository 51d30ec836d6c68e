"""Backends that run a graph on buffers which the runtime owns."""
