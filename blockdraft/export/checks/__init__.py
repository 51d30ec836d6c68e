"""Parity between a bundle and its checkpoint."""
