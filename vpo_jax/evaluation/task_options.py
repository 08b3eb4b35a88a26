from vpo_jax.evaluation.plan import inherited_options as inherited_options
