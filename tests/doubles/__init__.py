"""Strict stand-ins for the GPU libraries. They prove our side of each contract, not the real thing."""
