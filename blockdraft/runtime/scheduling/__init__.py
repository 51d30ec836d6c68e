"""Requests, from a caller's input through the queue and the batch to a result."""
