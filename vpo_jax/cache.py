from vpo_jax.files import cache_folder as cache_folder
