"""Headrace against torch.compile."""
