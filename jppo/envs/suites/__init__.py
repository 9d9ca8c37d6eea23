"""One adapter for each suite of JAX environments. Each imports its suite only when it is used.

An adapter has `names()`, `by_name(name, kwargs)` and `adapt(env, kwargs)`. The last two give an
`Env` that never resets itself, and that tells a time limit from a termination. If some names can't
just be made, its `obstacle(name)` says why, and downloads nothing. If users can register
environments of their own, its `makers(name)` gives the classes and functions behind a name.
"""
