"""What a notebook defines is sent by its content, which relies on some of JAX's private names."""

import io
import subprocess
import sys

import chex
import equinox
import jax
from flax import nnx, struct

from jppo.hosted.workers.pickling import Pickler


def test_a_class_is_the_same_pytree_in_another_process():
    class Params(struct.PyTreeNode):
        wind: float
        size: int = struct.field(pytree_node=False, default=3)

    @chex.dataclass
    class State:
        place: float

    @jax.tree_util.register_pytree_node_class
    class Pair:
        def __init__(self, *both):
            self.both = both

        def tree_flatten(self):
            return self.both, None

        @classmethod
        def tree_unflatten(cls, _, both):
            return cls(*both)

    class Layer(equinox.Module):
        weight: float
        name: str = equinox.field(static=True, default="layer")

        def __init__(self, half):
            self.weight = 2 * half

    class Linear(nnx.Module):
        def __init__(self):
            self.weight = nnx.Param(7.0)

    made = Layer(5.0)

    def show():
        tree = jax.tree.map(lambda x: 2 * x, (Params(1.0), State(place=2.0), Pair(3.0, 4.0)))
        tree = *tree, jax.tree.map(abs, (made, Layer(6.0))), nnx.state(Linear())
        return [(jax.tree_util.keystr(k), x) for k, x in jax.tree.leaves_with_path(tree)]

    Pickler(data := io.BytesIO()).dump(show)
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
    there = subprocess.check_output([sys.executable, "-c", script], input=data.getvalue())
    assert there.decode().strip() == str(show())
