"""Logged episodes are never joined or split in silence, under whatever names they come."""

import numpy as np
import pytest

import jppo
from tests.toys import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
# Three episodes of four steps. The second terminates, and the others reach a time limit.
ROW, OBS = np.arange(12), np.arange(15.0).reshape(3, 5)
STEPS = {"observations": OBS[:, :-1].ravel(), "actions": np.sin(ROW), "rewards": ROW}
STEPS["terminals"] = ROW == 7
AFTER, LAST = OBS[:, 1:].ravel(), ROW % 4 == 3
WHOLE = STEPS | {"next_observations": AFTER, "timeouts": LAST}


def steps_of(source, **options):
    return jppo.load_dataset(source, **options).replace(extras={})


@pytest.mark.parametrize(
    "names",
    [
        "obs action reward terminated next_obs truncated",
        "observation actions rewards terminations next_observation truncations",
        "states acts rews is_terminal next_states is_last",
        "observations actions rewards terminals obs_next dones",
    ],
)
def test_the_usual_other_names_are_understood(names):
    assert_same(steps_of(dict(zip(names.split(), WHOLE.values(), strict=True))), steps_of(WHOLE))


@pytest.mark.parametrize(
    "columns",
    [
        {"is_last": LAST},
        {"dones": LAST},
        {"episode_starts": ROW % 4 == 0},
        {"episode_id": ROW // 4},
        {"episode_id": np.repeat(["a", "b", "a"], 4), "timeouts": 0 * ROW},
    ],
)
def test_any_column_that_tells_episodes_apart_does(columns):
    assert_same(steps_of(STEPS | columns), steps_of(STEPS | {"timeouts": LAST}))


def test_in_rlds_an_episodes_last_row_is_only_its_final_observation():
    rows = {
        name: np.pad(STEPS[name].reshape(3, 4), [(0, 0), (0, 1)]) for name in ("actions", "rewards")
    }
    rows |= {"observation": OBS, "is_last": OBS % 5 == 4, "is_terminal": OBS == 9}
    found, expected = steps_of({name: x.ravel() for name, x in rows.items()}), steps_of(WHOLE)
    assert_same(found.replace(next_obs=None), expected.replace(next_obs=None))
    assert_same(found.next_obs[ROW != 7], AFTER[ROW != 7])


@pytest.mark.parametrize("name", ["Done", "episode_ended", "TimeLimit.truncated"])
def test_a_column_that_looks_like_episodes_ends_is_not_passed_over(name):
    with pytest.raises(ValueError, match=f"Rename '{name}'"):
        jppo.load_dataset(STEPS | {name: LAST})


def test_timeouts_of_zero_and_rounding_neither_join_nor_split():
    found = steps_of(WHOLE | {"timeouts": 0 * ROW, "next_observations": AFTER * (1 + 1e-6)})
    assert np.flatnonzero(found.ended).tolist() == [3, 7, 11]


@pytest.mark.parametrize(
    ("source", "message", "episodes"),
    [
        (STEPS | {"terminals": 0 * ROW}, "Nothing in the data ends an episode", 1),
        (STEPS | {"next_obs": AFTER + 0.1}, "taken to be one row each", 12),
        (WHOLE | {"next_observations": AFTER + 0.1}, "as 'timeouts' has them", 3),
    ],
)
def test_what_is_in_doubt_gets_a_warning(source, message, episodes):
    with pytest.warns(UserWarning, match=message):
        assert jppo.load_dataset(source).ended.sum() == episodes


@pytest.mark.parametrize(
    ("source", "ends"),
    [
        (WHOLE | {"timeouts": ROW == 1}, [1, 3, 7, 11]),
        (WHOLE | {"episode_id": ROW // 2}, [1, 3, 5, 7, 9, 11]),
        ({name: x[::-1] for name, x in WHOLE.items()}, [*ROW]),
    ],
)
def test_an_end_that_the_timeouts_lack_counts_too(source, ends):
    assert np.flatnonzero(jppo.load_dataset(source).ended).tolist() == ends


def test_dones_are_terminations_unless_they_look_like_a_time_limit():
    steps = {name: x for name, x in STEPS.items() if name != "terminals"}
    data = jppo.load_dataset(steps | {"done": np.isin(ROW, (2, 7, 11))})
    assert np.flatnonzero(data.terminated).tolist() == [2, 7, 11]
    for source in (steps | {"done": LAST}, cut(steps | {"dones": LAST}, [4, 8])):
        with pytest.raises(ValueError, match="3 episodes are done after 4 steps"):
            jppo.load_dataset(source)


def cut(source, ends):
    return [{k: x[rows] for k, x in source.items()} for rows in np.split(ROW, ends)]


@pytest.mark.parametrize("has_next", [False, True])
def test_a_list_of_episodes_loads_as_its_concatenation_does(has_next):
    whole = STEPS | {"actions": np.where(ROW < 4, 1, 3 * STEPS["actions"])}  # at first only ones
    whole |= {"who": np.repeat(["a", "bcd", "é"], 4)} | ({"next_obs": AFTER} if has_next else {})
    episodes = cut(whole, [4, 8, 11])  # the last has one step
    for episode in episodes:
        episode["who"] = np.array(episode["who"].tolist())
    expected = jppo.load_dataset(whole | {"timeouts": LAST | (ROW == 10)})
    assert_same(jppo.load_dataset(episodes), expected)
    assert_same(jppo.load_dataset(tuple(episodes)), expected)


def test_an_episode_may_have_its_final_observation_as_one_more_row():
    episodes = [x | {"observations": obs} for x, obs in zip(cut(STEPS, [4, 8]), OBS, strict=True)]
    assert_same(steps_of(episodes), steps_of(WHOLE))
    with pytest.raises(ValueError, match="has 12 rows, but 'observations' has 13"):
        jppo.load_dataset(STEPS | {"observations": np.arange(13.0)})  # several episodes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [0, np.nan, 0, 0]}, "'rewards' holds nan in row 1"),
        ({"actions": [0, 0, np.inf, 0]}, "'actions' holds inf in row 2"),
        ({"observations": np.ones((4, 2))}, r"'observations' have shape \(2,\)"),
        ({"weight": np.ones(4)}, "a column 'weight'"),
    ],
)
def test_an_error_names_its_episode(change, message):
    *good, last = cut(STEPS, [4, 8])
    with pytest.raises(ValueError, match=f"Entry 2 of the list: .*{message}"):
        jppo.load_dataset([*good, last | change])


def test_actions_outside_their_bounds_have_a_way_in():
    def actions(largest, **options):
        source = WHOLE | {"actions": np.linspace(0, largest, 12)}
        source |= dict.fromkeys(("observations", "next_observations"), np.zeros((12, 3)))
        return jppo.load_dataset(source, env="Pendulum-v1", **options).actions

    with pytest.warns(UserWarning, match="a little outside their bounds"):
        assert actions(2.1).max() == 2
    with pytest.raises(ValueError, match="clip_actions=True"):
        actions(3)
    assert actions(3, clip_actions=True).max() == 2
