"""The verifier, and the KV cache on the host and on a GPU."""
