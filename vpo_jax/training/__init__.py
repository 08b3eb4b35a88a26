"""One training step: from episodes to advantages, batches and the update."""
