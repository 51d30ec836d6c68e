"""Checkpoints of the SpecDec paper, read without fairseq."""
