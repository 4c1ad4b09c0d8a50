"""`headrace batch`: a file of jobs becomes a folder of pictures, videos or speech. See docs/batches.md."""
