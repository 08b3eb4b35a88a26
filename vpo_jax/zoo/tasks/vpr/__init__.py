"""The VPR paper's games, in which an oracle marks every action."""
