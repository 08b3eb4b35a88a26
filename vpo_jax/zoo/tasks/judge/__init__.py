"""A language model as the reward: it scores answers, or the turns of an environment, by a rubric."""
