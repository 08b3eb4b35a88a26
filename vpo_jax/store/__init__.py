"""What a run stores: its folder, checkpoints and logs, and how all of those open again."""
