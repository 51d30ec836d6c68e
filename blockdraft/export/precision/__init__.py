"""FP16 and INT8: activation ranges, and the layers that must stay at higher precision."""
