"""The trainer: planning a run, its step, batching and the learner."""
