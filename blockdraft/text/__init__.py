"""Text to ids and back: tokenizers, prompts, sentences and streaming."""
