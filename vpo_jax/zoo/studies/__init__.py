"""Small-scale replications, each a few configs handed to the same trainer."""
