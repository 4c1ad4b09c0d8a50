"""Runs models on a Vulkan device, whose memory PyTorch cannot address. See docs/vulkan-backend.md."""
