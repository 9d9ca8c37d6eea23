"""The entry points write their keywords out, so each list must keep up with what it stands for."""

import dataclasses
import inspect

import pytest

import jppo
from jppo.policy.parts import NETWORK_PARTS, PARTS
from jppo.runs.options import RunOptions

PRIVATE = {"part_names", "finetune_steps", "tracked_as"}
OPTIONS = {f.name: f.default for f in dataclasses.fields(RunOptions)}
SHARED = dict.fromkeys(PARTS) | {k: x for k, x in OPTIONS.items() if k not in PRIVATE}
NOT_OFFLINE = {"randomize", "extra_loss", "fixed", "init_from"}
NOT_OFFLINE |= {"eval_randomize", "eval_opponent", "eval_metric"}
OF_WORKERS = {"env_workers", "env_timeout"}
TAKEN = {
    jppo.run: SHARED.keys(),
    jppo.run_sweep: SHARED.keys() - {"eval_env", "video_every"} - OF_WORKERS,
    jppo.run_offline: SHARED.keys() - NOT_OFFLINE - OF_WORKERS,
    jppo.make_ppo: PARTS,
    jppo.make_train: PARTS,
    jppo.make_sweep: PARTS,
    jppo.make_offline: {"algorithm", "optimizer", *NETWORK_PARTS},
    jppo.load_policy: {"algorithm", *NETWORK_PARTS},
    jppo.rate: {"env", "algorithm", *NETWORK_PARTS},
}


@pytest.mark.parametrize("function", TAKEN)
def test_each_part_and_option_is_written_out_with_its_default(function):
    written = inspect.signature(function).parameters.values()
    assert not any(p.kind is p.VAR_KEYWORD for p in written)
    defaults = {p.name: p.default for p in written if p.name in SHARED}
    assert defaults == {name: SHARED[name] for name in TAKEN[function]}


@pytest.mark.parametrize("function", TAKEN)
def test_a_misspelt_keyword_gets_a_suggestion(function):
    with pytest.raises(ValueError, match=r"argument 'netwrk'\. Did you mean 'network'"):
        function({}, netwrk=None)


def test_a_keyword_of_run_that_a_sibling_lacks_gets_the_reason():
    with pytest.raises(ValueError, match=r"own environment\. Leave eval_env out"):
        jppo.run_sweep({}, seeds=1, eval_env="CartPole-v1")
    with pytest.raises(ValueError, match="Leave init_from out"):
        jppo.run_offline({}, None, init_from="runs/a")
