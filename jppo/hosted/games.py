"""PettingZoo's AEC environments as games of turns. A seat is an index into `possible_agents`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jppo.base.errors import InputError
from jppo.base.types import PyTree
from jppo.envs import spaces
from jppo.envs.base import detached
from jppo.envs.boundary import check_action_space
from jppo.envs.masks import MaskForm, can_mask, has_mask, mask_in, with_mask, without_mask
from jppo.envs.sequences import padded_space
from jppo.envs.spaces import ACTION_MASK, PLAYER, Discrete
from jppo.envs.team import Team
from jppo.hosted.aec import Game
from jppo.hosted.base import HostEnvs, HostStep, checked_obs, faulty_steps
from jppo.hosted.randomness import give_streams
from jppo.hosted.rows import as_rows, batch_of, picture_of, zero_action
from jppo.math.trees import take

# A game that gives no mask in as many rounds of moves is taken to have none.
_PROBED_ROUNDS = 2
_ONE = np.ones(1, bool)


class Games(HostEnvs):
    """A step is one move in each. Its `reward` and `score` have an axis of seats."""

    def __init__(
        self, name: str, envs: list[Any], info_keys: Sequence[str], *, is_ours: bool
    ) -> None:
        super().__init__(name, len(envs), info_keys)
        self._envs, self._is_ours, self._is_watched = envs, is_ours, False
        self._games = [Game(envs, i) for i in range(len(envs))]

    def inspect(self, read_masks: bool) -> None:
        """Masks are always read, since no policy of a game was made without them."""
        game, env = self._games[0], self._envs[0]
        with self._reporting():
            game.reset(0)  # before which there may be no spaces
            agents = game.agents
            self._spaces = [padded_space(env.observation_space(a), self.max_items) for a in agents]
            self._declared = [env.action_space(a) for a in agents]
            self._actions = [*map(spaces.from_gym, self._declared)]
            for space in self._actions:
                check_action_space(space)
            self._forms = self._mask_forms(game)
            observed = tuple(
                with_mask(space, form and form.space)
                for space, form in zip(self._spaces, self._forms, strict=True)
            )
            self._players = players = _players(agents, observed, self._actions)
            shared, masks = players.stacked_space, [*map(mask_in, observed)]
            self._are_alike = players.sees_alike and players.acts_alike
            self._are_alike &= all(spaces.outline(x) == spaces.outline(masks[0]) for x in masks)
            if self._are_alike:
                shared = with_mask(shared, masks[0])
            self._has_own_bounds = [
                spaces.to_plain(x) != spaces.to_plain(players.action_space) for x in self._actions
            ]
        space = spaces.with_entries(shared, {PLAYER: Discrete(len(agents))})
        self.spec = detached(self.name, space, players.action_space, players=len(agents))
        self.spec = self.spec.replace(seats=players, adds_mask=any(self._forms))
        if getattr(env, "render_mode", None) == "rgb_array":
            self.spec = self.spec.replace(steps_per_second=env.metadata.get("render_fps"))

    def reset(self, seed: int) -> PyTree:
        with self._reporting():
            give_streams(self._envs, seed)
            self._rows = [self._restart(game, seed + i) for i, game in enumerate(self._games)]
            self._obs = batch_of(self._rows, self.spec.observation_space)
            return self._obs

    def step(self, action: PyTree, allows_inf: bool) -> HostStep:
        with self._reporting():
            games, rows, space = self._games, self._rows, self.spec.observation_space
            reward = np.zeros((len(games), self.spec.players))
            terminated, truncated = np.zeros((2, len(games)), bool)
            is_out, entries = np.zeros(reward.shape, bool), []
            for i, (game, move) in enumerate(zip(games, self._moves(action), strict=True)):
                mover = game.seat
                game.move(move)
                if self.entries.names:
                    entries.append(self.entries.of_agents([game.info(mover)], _ONE))
                if not game.can_move:
                    if game.is_ending():
                        rows[i] = self._last_row(game) or rows[i]
                        if self._is_watched and i == 0:
                            self.last_picture = np.array(picture_of(game.env))
                    game.retire()
                if game.can_move:
                    rows[i] = self._row(game, game.seat, game.observe(game.seat))
                else:
                    terminated[i], truncated[i] = all(game.terminated), game.truncated
                    if game.truncated:
                        is_out[i] = game.terminated
                reward[i] = game.take_pay()

            obs = final_obs = batch_of(rows, space)
            faulty = faulty_steps(self._obs, reward, terminated, final_obs, allows_inf)
            if (over := terminated | truncated | faulty).any():
                for i in np.flatnonzero(over).tolist():
                    rows[i] = self._restart(games[i])
                obs = batch_of(rows, space)
            self._obs = obs
            return HostStep(
                obs=obs,
                final_obs=final_obs,
                reward=reward,
                terminated=terminated,
                truncated=truncated | faulty,
                valid=np.ones_like(over),
                faulty=faulty,
                info={k: np.concatenate([each[k] for each in entries]) for k in self.entries.names},
                score=reward,
                game_over=over,
                is_out=is_out,
            )

    def close(self) -> None:
        for env in self._envs if self._is_ours else ():
            env.close()

    def _picture(self) -> Any:
        self._is_watched = True
        return picture_of(self._envs[0])

    def _mask_forms(self, game: Game) -> list[MaskForm | None]:
        """For each seat, how its mask joins its observation, if it needs one that isn't in it."""
        first, actions = None, None
        is_masked = any(map(has_mask, self._spaces))
        for _ in range(0 if is_masked else _PROBED_ROUNDS * len(game.agents)):
            seat, actions = game.seat, self._actions[game.seat]
            if not can_mask(actions):
                break
            first = _mask_beside(game, game.observe(seat))
            if is_masked := first is not None:
                break
            game.move(zero_action(self._declared[seat], actions))
            game.retire()
            if not game.can_move:
                break
        return [
            MaskForm.of(own, first if spaces.outline(own) == spaces.outline(actions) else None)
            if is_masked and not has_mask(space)
            else None
            for space, own in zip(self._spaces, self._actions, strict=True)
        ]

    def _moves(self, action: PyTree) -> list[Any]:
        """For each game, the action as a member of its mover's own space."""
        seats = [game.seat for game in self._games]
        if isinstance(self.spec.action_space, Discrete):
            return [self._declared[s].dtype.type(x) for s, x in zip(seats, action, strict=True)]
        moves = []
        for i, seat in enumerate(seats):
            own = take(action, slice(i, i + 1))
            own = spaces.clip(self._actions[seat], own) if self._has_own_bounds[seat] else own
            moves += as_rows(self._declared[seat], own)
        return moves

    def _restart(self, game: Game, seed: int | None = None) -> dict[str, Any]:
        game.reset(seed)
        return self._row(game, game.seat, game.observe(game.seat))

    def _last_row(self, game: Game) -> dict[str, Any] | None:
        """What the player who would move next sees of a game's end, if it is shown anything."""
        seat = game.upcoming()
        raw = None if seat is None else game.observe(seat)
        return None if seat is None or raw is None else self._row(game, seat, raw, is_last=True)

    def _row(self, game: Game, seat: int, raw: Any, *, is_last: bool = False) -> dict[str, Any]:
        """The policy's observation, as a copy. Nobody acts on the last, so it needs no mask."""
        space, form, mask = self._spaces[seat], self._forms[seat], None
        if not has_mask(space):
            mask = None if is_last else _mask_beside(game, raw)
            raw = without_mask(raw)
        row = checked_obs(raw, space, what=f"the observation of {game.agents[seat]}")
        if form is not None:
            row = with_mask(row, form.read(mask))
        elif mask is not None and can_mask(self._actions[seat]):
            raise InputError(
                f"it gives an {ACTION_MASK} now, but gave none for the first moves of a game, so "
                "the policy has no place for one. Give one from the first move on."
            )
        if not self._are_alike:
            row = self._players.row(seat, row, np)
        return spaces.with_entries(row, {PLAYER: seat})


def _players(agents: Sequence[Any], observed: Sequence[PyTree], actions: Sequence[PyTree]) -> Team:
    """They share a policy, so their spaces become one as those of a team do."""
    if any(isinstance(space, dict) and PLAYER in space for space in observed):
        raise InputError(
            f"its observation has an entry {PLAYER!r}, which jppo adds itself. Give it another "
            "name."
        )
    players = Team(
        names=tuple(map(str, agents)),
        observation_spaces=tuple(observed),
        action_spaces=tuple(actions),
    )
    if not (players.acts_alike or all(isinstance(space, Discrete) for space in actions)):
        kinds = dict(zip(players.names, map(spaces.outline, actions), strict=True))
        raise InputError(
            f"its players have the action spaces {kinds}. They share one policy, so their spaces "
            "must be alike, or all Discrete."
        )
    return players


def _mask_beside(game: Game, obs: Any) -> Any:
    """The mask of the player to move, if its observation space has no entry for one, or None."""
    return game.mask() if (mask := mask_in(obs)) is None else mask
