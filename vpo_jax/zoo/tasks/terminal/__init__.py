"""An agent with a real shell, under the rules of RLVP's software-repair experiments (arXiv 2607.07435)."""
