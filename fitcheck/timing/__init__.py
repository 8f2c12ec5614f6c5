"""Timing llama-server: the arms, the method, and the saved results."""
