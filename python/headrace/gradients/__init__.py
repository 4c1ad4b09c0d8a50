"""Runs a captured region forward and backward, as a short chain of autograd nodes."""
