"""Agents that call simulated tools, under rules that their prompts do not state (RLVP, arXiv 2607.07435)."""
