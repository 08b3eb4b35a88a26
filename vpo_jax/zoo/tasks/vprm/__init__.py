"""Step-by-step judgements under a protocol, with a reward for each step (VPRM)."""
