"""What every GPU backend shares: CUDA, its graphs, and an engine whose cache is allocated once."""
