"""The sampling rate inside a real ComfyUI."""
