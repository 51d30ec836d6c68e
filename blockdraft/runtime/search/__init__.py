"""A search owns a source's hypotheses, and decides which scored tokens to keep."""
