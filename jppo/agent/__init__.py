"""A network with its spaces and its normalizer: acting, `Policy`, and the guarded gradient step."""
