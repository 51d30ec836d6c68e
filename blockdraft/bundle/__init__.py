"""The bundle format: what export writes and the runtime reads."""
