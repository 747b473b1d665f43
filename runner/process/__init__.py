"""The worker process that owns a GPU, and our connection to it."""
