"""The rows of fine-tuning."""
