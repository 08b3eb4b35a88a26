from vpo_jax.evaluation.transcript import text_table as text_table
