"""The adapter for Pgx's one-player games. They have no time limit but `max_episode_steps`."""

import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jppo.core.optional import require
from jppo.core.types import PyTree
from jppo.envs.base import Env, Step
from jppo.envs.spaces import ACTION_MASK, Discrete
from jppo.envs.suites.parts import (
    SEVERAL_PLAYERS,
    count,
    multi_player,
    plain_env,
    refuse_kwargs,
    with_time_limit,
)

_LIMIT = "max_episode_steps"


def names() -> list[str]:
    import pgx

    return sorted(pgx.available_envs())


def obstacle(name: str) -> str | None:
    return None if name == "2048" or name.startswith("minatar-") else SEVERAL_PLAYERS


def by_name(name: str, kwargs: Mapping[str, Any]) -> Env:
    import pgx

    if name == "bridge_bidding":  # which would first ask for a download
        raise multi_player(f"pgx/{name}", 4)
    env = pgx.make(name)
    if arguments := {k: v for k, v in kwargs.items() if k != _LIMIT}:
        env = type(env)(**arguments)
    return adapt(env, {k: v for k, v in kwargs.items() if k == _LIMIT})


def adapt(env: Any, kwargs: Mapping[str, Any]) -> Env:
    refuse_kwargs(kwargs, _LIMIT)
    name = f"pgx/{env.id}"
    if env.num_players > 1:
        raise multi_player(name, env.num_players)

    def observe(state: Any) -> PyTree:
        return {"observation": state.observation, ACTION_MASK: state.legal_action_mask}

    def reset(key: jax.Array) -> tuple[PyTree, PyTree]:
        state = env.init(key)
        return observe(state), state

    def step(key: jax.Array, state: Any, action: jax.Array) -> Step:
        state = env.step(state, action, key)
        return Step(
            obs=observe(state),
            state=state,
            reward=state.rewards[0],
            terminated=state.terminated,
            truncated=state.truncated,
            info={},
        )

    (choices,) = jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask.shape
    rate = None if env.id.startswith("minatar") else 4
    adapted = plain_env(
        name, reset, step, Discrete(choices), steps_per_reset=4, draw=_draw, steps_per_second=rate
    )
    return with_time_limit(adapted, count(_LIMIT, kwargs[_LIMIT]) if _LIMIT in kwargs else None)


def _draw(states: Sequence[Any], _: None) -> Iterator[np.ndarray]:
    """Pgx draws SVG. Its text gets Matplotlib's font, since a server may have none."""
    import matplotlib
    from PIL import Image

    resvg, font = require("resvg_py", "Drawing Pgx", "render"), "DejaVu Sans"
    fonts = [str(Path(matplotlib.get_data_path(), "fonts", "ttf"))]
    families = dict.fromkeys(("font_family", "serif_family", "monospace_family"), font)
    for state in states:
        svg = jax.device_put(state).to_svg()
        png = resvg.svg_to_bytes(svg, background="white", dpi=96, font_dirs=fonts, **families)
        yield np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))
