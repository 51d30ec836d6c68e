"""Text to text: the draft-verify loop and all that it needs. No torch, no transformers."""
