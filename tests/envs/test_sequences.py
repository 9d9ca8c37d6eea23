"""A Sequence becomes a padded list, whatever its items are and however they are given."""

import collections

import gymnasium.spaces as gym
import jax
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space, iterate

import jppo
from jppo.envs import spaces
from jppo.envs.arrange import as_observations
from jppo.envs.sequences import check_padded, maxima, padded_space
from tests.toys import assert_same

BOX, PAIR = gym.Box(-1, 1, (2,)), gym.Tuple([gym.Discrete(5), gym.Discrete(5)])
ITEMS = {
    "box": BOX,
    "number": gym.Box(0, 1, ()),
    "image": gym.Box(0, 255, (2, 3), np.uint8),
    "choice": gym.Discrete(4),
    "choices": gym.MultiDiscrete([2, 5]),
    "flags": gym.MultiBinary(3),
    "pair": PAIR,
    "nested": gym.Dict(place=BOX, more=gym.Tuple([gym.Dict(kind=gym.Discrete(3)), PAIR])),
}


def padded(value, declared, most=3, leading=()):
    space = spaces.from_plain(spaces.to_plain(padded_space(declared, most)))  # as a run stores it
    return as_observations(value, space, "obs", leading, np)


@pytest.mark.parametrize("stack", [False, True])
@pytest.mark.parametrize("name", ITEMS)
def test_the_items_come_first_and_zeros_follow(name, stack):
    declared = gym.Sequence(ITEMS[name], stack=stack, seed=0)
    space = padded_space(declared, 3)
    for count in range(4):
        value = declared.sample(mask=(count, None)) if count else ()
        if stack and not count:
            value = jax.tree.map(lambda x: x[:0], declared.sample())
        found = padded(value, declared)
        assert_same(as_observations(found, space, "obs", (), np), found)
        assert found["is_item"].tolist() == [1] * count + [0] * (3 - count)
        each = list(iterate(declared.stacked_feature_space, value)) if stack else value
        for i in range(3):
            item = jax.tree.leaves(jax.tree.map(lambda x, i=i: x[i], found["items"]))
            expected = jax.tree.leaves(each[i]) if i < count else map(np.zeros_like, item)
            assert all(np.array_equal(a, b) for a, b in zip(item, expected, strict=True))
        for leaf, x in zip(jax.tree.leaves(space), jax.tree.leaves(found), strict=True):
            assert (x.shape, x.dtype) == (leaf.shape, spaces.dtype(leaf))


def test_only_the_space_tells_rows_from_columns():
    value = np.array([1, 2]), np.array([3, 4])
    rows, columns = (padded(value, gym.Sequence(PAIR, stack=x))["items"] for x in (False, True))
    assert [x.tolist() for x in rows] == [[1, 3, 0], [2, 4, 0]]
    assert [x.tolist() for x in columns] == [[1, 2, 0], [3, 4, 0]]


def test_usual_containers_and_a_vector_envs_batch_are_taken():
    job = collections.namedtuple("Job", "size")
    declared = gym.Sequence(gym.Dict(size=gym.Box(0, 9, (1,))))
    for value in (
        collections.deque([job(2), job(3)]),
        [{"size": 2}, {"size": 3}],
        {"size": [2, 3]},
    ):
        assert padded(value, declared)["items"]["size"].tolist() == [[2], [3], [0]]
    batch = batch_space(declared, 2).sample(mask=((1, None), (3, None)))
    assert padded(batch, declared, leading=(2,))["is_item"].tolist() == [[1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("item", "value", "message"),
    [
        (BOX, np.zeros((4, 2)), r"obs\['jobs'\] has 4 items, but max_items allows it 3"),
        (BOX, np.zeros((2, 3)), r"has items of shape \(3,\), but its space says \(2,\)"),
        (BOX, np.zeros(2), r"has items of shape \(\)"),
        (BOX, np.zeros((2, 1, 2)), r"has items of shape \(1, 2\)"),
        (BOX, None, "must be a list of items"),
        (BOX, [np.zeros(2), np.zeros(3)], "must be an array of numbers"),
        (gym.Discrete(3), [0.5], "holds integers"),
        (gym.Box(0, 9, (), int), [0.5], "holds fractions"),
        (PAIR, [(1, 2, 3)], "must have 2 parts"),
        (gym.Dict(a=BOX), [{"b": 1}], r"must have the keys \['a'\]"),
        (gym.Dict(a=BOX, b=BOX), {"a": np.zeros((1, 2)), "b": []}, r"one length, .* \[0, 1\]"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(item, value, message):
    with pytest.raises(ValueError, match=message):
        padded({"jobs": value}, gym.Dict(jobs=gym.Sequence(item)))


def test_each_list_may_have_its_own_maximum():
    declared = gym.Dict(jobs=gym.Sequence(BOX), shop=gym.Tuple([BOX, gym.Sequence(BOX)]))
    stated = jppo.Config(max_items='{"jobs": 5, "shop/1": 2}').max_items
    assert maxima(padded_space(declared, stated)) == {"jobs": 5, "shop/1": 2}
    assert maxima(padded_space(declared, jppo.Config(max_items="4").max_items))["shop/1"] == 4
    with pytest.raises(ValueError, match=r"'jobs' .* Set max_items=N, or .* --max-items N"):
        padded_space(declared, None)
    with pytest.raises(ValueError, match=r"has only \['jobs'\], so add 'shop/1': N"):
        padded_space(declared, {"jobs": 5})
    for wrong in (0, True, "many", {"jobs": 1.5}):
        with pytest.raises(ValueError, match="max_items must be a whole number"):
            jppo.Config(max_items=wrong)


@pytest.mark.parametrize("declared", [gym.Sequence(BOX), gym.Tuple([gym.Sequence(BOX)])])
def test_a_mask_beside_a_list_leaves_it_whole_and_its_name_as_it_was(declared):
    space = padded_space(declared, 3)
    masked = spaces.with_entries(space, {"action_mask": spaces.MultiBinary((2,))})
    assert masked["observation"] is space
    assert spaces.outline(padded_space(declared, maxima(masked))) == spaces.outline(space)


def test_what_cannot_be_padded_is_refused_by_name():
    with pytest.raises(ValueError, match="not inside another Sequence"):
        padded_space(gym.Sequence(gym.Dict(parts=gym.Sequence(BOX))), 3)
    with pytest.raises(ValueError, match="A Sequence must be in the observation"):
        spaces.from_gym(gym.Sequence(gym.Discrete(2)))
    with pytest.raises(ValueError, match="must be N flags"):
        check_padded(spaces.from_gym(gym.Dict(items=BOX, is_item=gym.MultiBinary(3))))
