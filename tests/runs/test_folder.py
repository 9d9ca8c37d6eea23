"""A run's folder never loses anything."""

import errno
import json
import logging
import re
import shutil

import filelock
import numpy as np
import pytest

import jppo
from jppo.runs.storage import orbax
from jppo.runs.storage.checkpoints import Checkpoint, Checkpoints
from jppo.runs.storage.folder import Folder
from tests.runs.conftest import CONFIG
from tests.runs.test_checkpoints import save
from tests.runs.test_resume import FIXTURES, contents
from tests.toys import Toy, assert_same, log_of, saved_steps, tiny

ODD_NAMES = ["Project [2026]/a", "sizes=[64, 64]", "back\\slash", "a*?{b}%41#|é", "\udcff"]


def edit(path, change):
    entries = json.loads(path.read_text())
    change(entries)
    path.write_text(json.dumps(entries))


@pytest.mark.parametrize("name", ODD_NAMES, ids=ascii)
def test_any_legal_path_holds_checkpoints_that_load_there_and_elsewhere(tmp_path, name):
    (tmp_path / name).mkdir(parents=True)
    save(Checkpoints(tmp_path / name), 7, None)
    assert Checkpoints(tmp_path / name).load().arrays["x"] == 7
    assert Checkpoints((tmp_path / name).rename(tmp_path / "plain")).load().arrays["x"] == 7


def test_what_orbax_left_unmerged_under_brackets_is_read(tmp_path):
    folder = tmp_path / "a[1]" / "state"
    folder.parent.mkdir()
    with orbax._checkpointer() as checkpointer:
        checkpointer.save(folder, {"x": np.arange(3)})
    assert not (folder / "manifest.ocdbt").exists()
    index = {"crc32": orbax.checksums(folder), "empty": {}}
    assert_same(orbax.read_arrays(folder, index), {"x": np.arange(3)})


def test_a_save_that_does_not_read_back_replaces_nothing(tmp_path, monkeypatch):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1, None, keep=1)
    monkeypatch.setattr(orbax, "_restore", lambda folder: {"x": np.array([0])})
    with pytest.raises(OSError, match="x does not read back"):
        save(checkpoints, 2, None, keep=1)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


def test_saving_leaves_logging_as_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    Checkpoints(tmp_path).save(Checkpoint(step=1, arrays={"x": np.ones(2)}), None, 1)
    assert logging.root.handlers == logging.getLogger("absl").filters == []


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3:/bucket/run", "weird+fs://host/run"])
def test_a_url_is_refused_wherever_a_path_goes(url, finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: jppo.run(CONFIG, out=url),
        lambda: jppo.run(CONFIG, init_from=url),
        lambda: jppo.load_policy(url),
        lambda: jppo.load_config(f"{url}.toml"),
        lambda: jppo.load_dataset(url),
        lambda: jppo.save_dataset(None, url),
        lambda: jppo.export(finished, url),
        lambda: jppo.save_video(finished, url),
        lambda: jppo.plot(finished, out=url),
    ):
        with pytest.raises(ValueError, match=r"is the URL.+Mount"):
            call()
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_overwrite_deletes_only_what_is_as_jppo_wrote_it(finished):
    mine = ["summary.csv", "checkpoints/keep/weights", "checkpoints/.draft-mine/x", "tensorboard/a"]
    for name in [*mine, "checkpoints/384/notes.txt", "checkpoints/5/model.pt"]:
        (finished / name).parent.mkdir(parents=True, exist_ok=True)
        (finished / name).write_text("mine")
    with (finished / "metrics.jsonl").open("a") as log:
        log.write("a remark\n")
    log = (finished / "metrics.jsonl").read_bytes()

    with pytest.warns(UserWarning, match="not as jppo wrote it|kept that as") as said:
        Folder(finished).clear()
    assert len(said) == 3
    assert saved_steps(finished) == []
    aside = ["checkpoints/damaged-384-1/384/notes.txt", "checkpoints/damaged-5-1/5/model.pt"]
    assert {(finished / name).read_text() for name in mine + aside} == {"mine"}
    assert (finished / "set-aside/1-metrics.jsonl").read_bytes() == log


def test_another_programs_record_is_not_taken_for_a_run(tmp_path):
    (tmp_path / "run.json").write_text('{"format": "torch"}')
    with pytest.raises(ValueError, match=r"no run.json says that jppo wrote it"):
        Folder(tmp_path).clear()


def test_a_table_with_the_users_own_column_is_kept(tmp_path):
    folder, table = (
        Folder(tmp_path),
        "rank,gamma,iqm,low,high,seeds,diverged\r\n1,0.9,1,1,1,2,0\r\n",
    )
    folder.write_summary(table)
    folder.write_summary(table)
    assert not (tmp_path / "set-aside").exists()
    folder.summary.write_text(table.replace("diverged", "diverged,notes"))
    with pytest.warns(UserWarning, match="kept that as"):
        folder.write_summary(table)
    assert "notes" in (tmp_path / "set-aside/1-summary.csv").read_text()


def test_an_old_checkpoint_that_the_user_added_to_is_not_rotated_away(tmp_path):
    checkpoints = Checkpoints(tmp_path)
    save(checkpoints, 1, None, keep=1)
    (tmp_path / "1/state/policy.onnx").write_text("mine")
    with pytest.warns(UserWarning, match="not as jppo wrote it"):
        save(checkpoints, 2, None, keep=1)
    assert (tmp_path / "damaged-1-1/1/state/policy.onnx").read_text() == "mine"


def test_a_resume_without_its_checkpoints_keeps_the_log(finished, tmp_path):
    log = (finished / "metrics.jsonl").read_bytes()
    shutil.rmtree(finished / "checkpoints")
    (finished / "checkpoints").symlink_to(tmp_path / "unmounted")
    with pytest.raises(ValueError, match=r"is a link to .+unmounted, which does not exist"):
        jppo.run(CONFIG, out=finished, resume=True)
    assert (finished / "metrics.jsonl").read_bytes() == log

    (finished / "checkpoints").unlink()
    with pytest.warns(UserWarning, match="has a log but no checkpoint"):
        jppo.run(CONFIG, out=finished, resume=True, callback=lambda row: True)
    assert (finished / "set-aside/1-metrics.jsonl").read_bytes() == log
    assert len(log_of(finished)) == 1


def test_a_log_as_an_editor_saves_it_resumes_as_a_clean_one(unbroken, finished):
    log = finished / "metrics.jsonl"
    log.write_bytes(b"\xef\xbb\xbf" + log.read_bytes().replace(b"\n", b"\r\n").strip())
    assert_same(jppo.run(CONFIG, out=finished, resume=True).metrics, unbroken[0].metrics)
    assert log.read_bytes().endswith(b"}\n")


@pytest.mark.parametrize("is_reused", [False, True])
def test_a_run_whose_folder_was_deleted_writes_nothing_more(tmp_path, unbroken, is_reused):
    out = tmp_path / "run"

    def delete(row):
        shutil.rmtree(out)
        if is_reused:
            shutil.copytree(unbroken[1], out)
        return True

    with pytest.raises(OSError, match="was deleted, moved or taken over"):
        jppo.run(tiny(), out=out, env=Toy(), callback=delete)
    found, expected = (
        {path.relative_to(folder): data for path, data in contents(folder).items()}
        for folder in (out, unbroken[1])
    )
    assert found == (expected if is_reused else {})


def test_without_flock_a_marker_locks_the_folder_and_is_named(tmp_path, monkeypatch):
    def no_flock(*args, **options):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", no_flock)
    message = f"without flock.+delete {re.escape(str(tmp_path / '.lock'))}"
    with Folder(tmp_path).locked(), pytest.raises(ValueError, match=message):
        Folder(tmp_path).locked().__enter__()
    with Folder(tmp_path).locked():
        assert (tmp_path / ".lock").exists()


def test_an_edited_record_is_refused(finished):
    edit(finished / "run.json", lambda x: x["config"].update(learning_rate=1e-6, activation="relu"))
    before = contents(finished)
    message = r"run.json has been edited.+learning_rate was 0.003, and is 1e-06; activation was"
    with pytest.raises(ValueError, match=message):
        jppo.run(jppo.load_config(finished / "run.json"), out=finished, resume=True)
    with pytest.raises(ValueError, match=r"edited.+: activation was 'tanh', and is 'relu'. Undo"):
        jppo.load_policy(finished)
    assert contents(finished) == before


def test_an_edit_is_also_found_beside_a_checkpoint_that_holds_no_record(tmp_path):
    folder = shutil.copytree(FIXTURES / "ea2e56c/memory", tmp_path / "run")
    edit(folder / "run.json", lambda x: x["config"].update(gamma=0.5))
    with pytest.raises(ValueError, match=r"edited.+gamma was 0.99, and is 0.5"):
        jppo.run(jppo.load_config(folder / "run.json"), out=folder, resume=True)


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("run.json", '"Discrete"', '"Discretd"'),
        ("run.json", '"action"', '"actiom"'),
        ("run.json", '"n": 2', '"n": "2"'),
        ("run.json", '"gamma": 0.99', '"gamma": []'),
        ("run.json", '"parts": []', '"parts": 3'),
        ("run.json", '"seed": 3', '"seed": null'),
        ("run.json", '"format": 1', '"format": null'),
        ("metrics.jsonl", '"skipped_updates": 0', '"skipped_updates": null'),
        ("metrics.jsonl", '"episode_return": null', '"episode_return": "x"'),
        ("metrics.jsonl", '"episode_return": null', '"episode_return": [1, 2]'),
        ("metrics.jsonl", '"step": 64', '"step": 32'),
    ],
)
def test_a_damaged_file_is_named(finished, name, old, new):
    text = (finished / name).read_text()
    assert old in text
    (finished / name).write_text(text.replace(old, new, 1))
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        jppo.plot(finished)
