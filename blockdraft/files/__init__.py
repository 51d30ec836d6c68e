"""Users' files: one reader for every command, and output that can be resumed."""
