"""Turns a call of a PyTorch model into graphs for the engine, and into a tape that can repeat the call."""
