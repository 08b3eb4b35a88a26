"""Record files, and the fields and chat messages in them."""
