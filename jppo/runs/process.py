def setup(**k):
    import jax; jax.config.update("jax_num_cpu_devices",2)
