"""The flat settings that users give, and the plan that is made of them. Nothing here imports JAX."""
