"""`Program` and `Actor`: a policy's step without its weights, and at work on a tape."""

import abc
from typing import Any

from jppo.base.types import PyTree
from jppo.hosted.tape import Tape


class Actor(abc.ABC):
    """A tape's `moves` are the action, the environment's action if that differs, and if they are
    not left to the learner, the log-probability and the extras of a stage `act`.

    Attributes:
        carried: What the last step has handed on, such as the memory.
    """

    carried: list[Any]

    @abc.abstractmethod
    def begin(self, weights: list[Any], carried: list[Any]) -> None:
        """`carried` is from before the rollout's first step."""

    @abc.abstractmethod
    def __call__(self, t: int) -> PyTree:
        """Write the moves of step `t`, and give the environments' actions."""


class Program(abc.ABC):
    @abc.abstractmethod
    def actor(self, tape: Tape, indices: range, count: int) -> Actor:
        """For the environments of some `indices`, out of the `count` that the `tape` has."""

    def packed(self) -> "Program | None":
        """What to pickle for another process, or None if it calls code that only this one has."""
        return self
