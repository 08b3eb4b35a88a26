"""Tasks made from other things: a reward function, or TRL's."""
