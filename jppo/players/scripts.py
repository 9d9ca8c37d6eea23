"""A plain function `obs -> action` as a `Player`.

It is compiled if a trace of it is the whole truth. Otherwise Python calls it, once for each action.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.base import Env
from jppo.math.collectives import anywhere
from jppo.math.randomness import as_key
from jppo.math.trees import select, take
from jppo.players.base import Player, Playing, Turn
from jppo.players.callbacks import call_python
from jppo.players.forms import Form
from jppo.players.reach import Reach

# The parameters that a function may have after the observation.
_OFFERED = ("mask", "key", "state", "agent")


def is_function(x: Any) -> bool:
    return callable(x) and not inspect.isclass(x)


class Script(Player):
    """It `is_compiled` if JAX has traced it."""

    def __init__(self, function: Callable[..., Any], env: Env, agent: int) -> None:
        self._function, self._form, self._calls = function, Form(env, agent), 0
        self._who = f"The function {getattr(function, '__name__', type(function).__name__)}"
        self._asked, self._first = _signature(function, self._who)
        self._reach, self._like = Reach(function), spaces.example(env.observation_space, (1,))
        self.is_compiled = not (self._reach.is_opaque or self._form.has_lists) and self._traces()
        self.needs_order = not self.is_compiled and self._reach.may_keep_state

    def first_state(self, count: int) -> PyTree:
        def rows(x: Any) -> jax.Array:
            x = jnp.asarray(x)
            return jnp.broadcast_to(x.astype(x.dtype), (count, *x.shape))

        try:
            return jax.tree.map(rows, self._first)
        except TypeError:
            raise self._state_error(self._first) from None

    def act(self, state: PyTree, turn: Turn) -> tuple[PyTree, PyTree]:
        form, active = self._form, turn.active
        obs, masks = form.observe(turn.obs)
        if not self.is_compiled:
            like = spaces.example(form.actions, active.shape), state
            actions, after = call_python(
                self._on_arrays, like, obs, masks, turn.keys, state, active
            )
            return form.as_rows(actions), after
        actions, after = self._traced(obs, masks, turn.keys, state)
        is_illegal = active & form.is_illegal(actions, masks, jnp)

        def refuse() -> PyTree:
            return select(
                is_illegal, call_python(self._checked, actions, actions, masks, active), actions
            )

        actions = jax.lax.cond(anywhere(is_illegal), refuse, lambda: actions)
        return form.as_rows(actions), select(active, after, state)

    def reset(self) -> None:
        if self.needs_order and hasattr(self._function, "reset"):
            self._function.reset()

    def start(self, count: int) -> Playing:
        return super().start(count) if self.is_compiled else _InPython(self, count)

    def _call(self, obs: PyTree, mask: PyTree, key: Any, state: Any, xp: Any) -> tuple[PyTree, Any]:
        offered = {"mask": mask, "state": state, "agent": self._form.name}
        given = {k: as_key(key) if k == "key" else offered[k] for k in self._asked}
        action = self._function(obs, **given)
        if "state" in given:
            if not (isinstance(action, tuple) and len(action) == 2):
                raise InputError(f"{self._who} takes a state, so it must return (action, state).")
            action, state = action
        return self._form.checked(action, f"{self._who} gave an action that", xp), state

    def _traced(self, *rows: PyTree) -> tuple[PyTree, PyTree]:
        return jax.vmap(functools.partial(self._call, xp=jnp))(*rows)

    def _traces(self) -> bool:
        """Whether it can be traced, and changes nothing then. Any change is taken back."""

        def trace() -> PyTree:
            keys, state = jnp.zeros((1, 2), jnp.uint32), self.first_state(1)
            return state, self._traced(*self._form.observe(self._like), keys, state)[1]

        try:
            before, after = (
                jax.tree.map(lambda x: (x.shape, x.dtype), x) for x in jax.eval_shape(trace)
            )
        except Exception:  # any error of its own comes again when Python calls it
            return False
        else:
            return before == after and not self._reach.has_changed()
        finally:
            self._reach.restore()

    def _in_python(
        self, obs: PyTree, masks: PyTree, keys: Any, states: list[Any], active: Any
    ) -> PyTree:
        """The actions. `states` become the next ones."""
        form, rows, self._calls = self._form, np.flatnonzero(active), self._calls + 1
        actions = jax.tree.map(
            lambda x: np.zeros(active.shape + x.shape, spaces.dtype(x)), form.actions
        )

        def call(i: Any, state: Any) -> tuple[PyTree, Any]:
            mask = jax.tree.map(np.array, take(masks, i))
            return self._call(form.in_python(take(obs, i)), mask, keys[i], state, np)

        is_checked = len(rows) > 1 and self._calls.bit_count() == 1
        first = copy.deepcopy(states[rows[0]]) if is_checked else None
        for i in rows:
            action, states[i] = call(i, states[i])
            jax.tree.map(lambda column, x, i=i: column.__setitem__(i, x), actions, action)
        if is_checked and self._reach.has_changed():  # as a table of what it has worked out may
            again = jax.tree.map(np.array_equal, call(rows[0], first)[0], take(actions, rows[0]))
            if not jax.tree.all(again):
                raise InputError(
                    f"{self._who} remembers its calls, but here it plays in {len(active)} "
                    "environments side by side, which would mix their episodes. Keep that in a "
                    "parameter, as in `def act(obs, state=0.0)`, and return (action, state)."
                )
        return self._checked(actions, masks, active)

    def _on_arrays(
        self, obs: PyTree, masks: PyTree, keys: Any, state: PyTree, active: Any
    ) -> PyTree:
        def stacked(like: np.ndarray, *rows: Any) -> np.ndarray:
            x = np.array(rows)
            if x.shape != like.shape or not np.can_cast(x.dtype, like.dtype, "same_kind"):
                raise ValueError
            return x.astype(like.dtype)

        states = [jax.tree.map(lambda x, i=i: x[i].copy(), state) for i in range(len(active))]
        actions = self._in_python(obs, masks, keys, states, active)
        try:
            return actions, jax.tree.map(stacked, state, *states)
        except ValueError:
            raise self._state_error(states[int(active.argmax())]) from None

    def _checked(self, actions: PyTree, masks: PyTree, active: Any) -> PyTree:
        for i in np.flatnonzero(active & self._form.is_illegal(actions, masks, np)):
            raise self._form.refusal(self._who, take(actions, i), take(masks, i))
        return actions

    def _state_error(self, state: Any) -> InputError:
        return InputError(
            f"{self._who} has the state {state!r:.100}, but in training a state must be numbers or "
            "arrays that keep the shapes and kinds of its default. Start a real number at 0.0."
        )


class _InPython(Playing):
    """Its states may be any objects, and its errors keep their tracebacks."""

    def __init__(self, script: Script, count: int) -> None:
        self._script, self._states = script, [None] * count
        self._observe, self._as_rows = map(jax.jit, (script._form.observe, script._form.as_rows))

    def act(self, turn: Turn, starts: Any) -> PyTree:
        script, states = self._script, self._states
        for i in np.flatnonzero(starts):
            states[i] = copy.deepcopy(script._first)
        obs, masks = jax.tree.map(np.asarray, self._observe(turn.obs))
        actions = script._in_python(obs, masks, turn.keys, states, turn.active)
        return jax.tree.map(np.asarray, self._as_rows(actions))


def _signature(function: Callable[..., Any], who: str) -> tuple[list[str], Any]:
    """Which of the offered arguments it asks for, and its first state."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # one of Python's own
        return [], None
    asked = [name for name in [*signature.parameters][1:] if name in _OFFERED]
    try:
        signature.bind(None, **dict.fromkeys(asked))
    except TypeError as error:
        raise InputError(
            f"{who} must take an observation, and may also take {', '.join(_OFFERED)}; but {error}."
        ) from None
    first = signature.parameters["state"].default if "state" in asked else None
    return asked, None if first is inspect.Parameter.empty else first
