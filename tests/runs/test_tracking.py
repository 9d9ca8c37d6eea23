"""The real clients, offline or on a local store."""

import json
import socket
import struct

import pytest

import jppo
from jppo.cli import main
from tests.host_toys import HostWalk
from tests.toys import Toy, log_of, tiny

pytestmark = pytest.mark.slow
FILMED = {
    "env": HostWalk,
    "video_every": 64,
    "resume": True,
    "eval_every": 999,
    "eval_greedy": True,
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address := f"sqlite:///{tmp_path}/mlflow.db")
    import mlflow

    return lambda: mlflow.MlflowClient(address)


def history(client, run, name):
    return sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, name))


def test_mlflow_gets_one_run_across_a_resume_and_a_server_that_is_down(
    store, tmp_path, monkeypatch
):
    out = tmp_path / "mine"
    jppo.run(tiny(), 5, out, tracker="mlflow", callback=lambda row: row["step"] == 64, **FILMED)
    with socket.socket() as closed, monkeypatch.context() as patch:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.warns(UserWarning, match="MLflow has not got all.+jppo track mlflow"):
            jppo.run(tiny(total_timesteps=160), out=out, **FILMED)
    monkeypatch.setattr("jppo.cli.running.setup", lambda: None)
    assert main(["track", "mlflow", str(out)]) == 0
    client = store()
    (run,) = client.search_runs([client.get_experiment_by_name("jppo").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["seed"]) == (
        "mine",
        "FINISHED",
        "5",
    )
    assert (run.data.params["total_timesteps"], run.data.tags["total_timesteps"]) == ("128", "160")
    assert history(client, run, "entropy") == [(row["step"], row["entropy"]) for row in log_of(out)]
    videos = {x.path for x in client.list_artifacts(run.info.run_id, "videos")}
    assert videos == {f"videos/step-{step}.mp4" for step in (0, 64, 128, 160)}

    settings, study = jppo.grid({"gamma": [0.5, 0.9]}), tmp_path / "study"
    options = {"env": Toy(), "tracker": "mlflow", "executor": "here"}
    table = jppo.run_experiment(tiny(), settings, seeds=1, out=study, **options)
    runs = client.search_runs([client.get_experiment_by_name("study").experiment_id])
    assert {(x.data.params["gamma"], x.data.tags["group"]) for x in runs} == {
        ("0.5", "study"),
        ("0.9", "study"),
    }
    for run in runs:
        own = table[table.run == str(study / run.info.run_name)]
        assert history(client, run, "value_loss") == [*zip(own.step, own.value_loss, strict=True)]
        (stored,) = json.loads((study / run.info.run_name / "tracked.json").read_text())["mlflow"][
            "runs"
        ]
        assert (stored["id"], stored["step"]) == (run.data.tags["jppo_id"], 128)


def records_in(data):
    """LevelDB's log: after a header, pieces within blocks of 32 KiB. Kinds 1 and 4 end a record."""
    at, record = 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


def test_wandb_gets_one_run_across_a_resume(tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    out, records = tmp_path / "mine", []
    jppo.run(tiny(), 5, out, tracker="wandb", callback=lambda row: row["step"] == 64, **FILMED)
    jppo.run(tiny(), out=out, **FILMED)
    for path in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb")):
        records += map(Record.FromString, records_in(path.read_bytes()))
    first, second = (x.run for x in records if x.HasField("run"))
    assert (first.run_id, first.display_name) == (second.run_id, "mine")
    assert {x.key: x.value_json for x in first.config.update}["seed"] == "5"
    rows = [{x.key or x.nested_key[0]: x.value_json for x in r.history.item} for r in records]
    sent = [(int(row["_step"]), float(row["entropy"])) for row in rows if "entropy" in row]
    assert sent == [(row["step"], row["entropy"]) for row in log_of(out)]
    assert [row["video_step"] for row in rows if "video" in row] == ["0", "64", "128"]
