"""Built-in tasks, the tiny policy and the studies. The rest of the package loads them by name."""
