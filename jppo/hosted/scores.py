"""A task's own score, below the wrappers that scale or clip its reward, or end it at lost lives."""

from typing import Any

import gymnasium

# Entries of the info: the task's own reward, and whether a reset has begun a new game.
SCORE, NEW_GAME = "jppo_score", "jppo_new_game"


def is_atari(env: Any) -> bool:
    return any(cls.__module__.startswith("ale_py") for cls in type(env.unwrapped).__mro__)


def hides_score(env: Any) -> bool:
    """Whether wrappers may stand between the task's score and the reward."""
    return env is not env.unwrapped and (is_atari(env) or env.has_wrapper_attr("return_rms"))


class _Game(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.score, self.is_new = 0.0, False

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.score, self.is_new = 0.0, True
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        outputs = self.env.step(action)
        self.score += float(outputs[1])
        return outputs

    def pay_out(self) -> float:
        """The score since the last call."""
        score, self.score, self.is_new = self.score, 0.0, False
        return score


def tap(wrapped: Any) -> _Game:
    """In Atari below all wrappers. Elsewhere those below the normalizer define the task."""

    def is_above(inner: Any) -> bool:
        is_wrapper = isinstance(inner, gymnasium.Wrapper) and not isinstance(inner, _Game)
        return is_wrapper and hides_score(inner)

    while is_above(wrapped.env):
        wrapped = wrapped.env
    if not isinstance(wrapped.env, _Game):
        wrapped.env = _Game(wrapped.env)
    return wrapped.env
