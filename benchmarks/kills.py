"""Kill a run at random moments, resume it each time, and compare it with an unbroken one.

The run has an LSTM and all three normalizers. Every third kill waits for a save to be under way.
The exit status is 1 if any array of the last checkpoint, or any byte of the log, differs.
"""

import argparse
import json
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.results import Table

TABLE = Table(
    "kills",
    "Kills | Of them during a save | Lines of the log | What differs from an unbroken run",
    "A run is killed at random moments and resumed. Its last checkpoint and its log are then "
    "compared byte for byte, but for the seconds.",
)
_PATIENCE = 600  # against a hang only
_STEPS_EACH = 64


def command(updates: int, between_saves: int = 20) -> list[str]:
    options = (
        f"--preset none --total-timesteps {updates * _STEPS_EACH} --num-envs 4 --num-steps 16 "
        "--num-minibatches 2 --memory lstm --memory-size 8 --hidden-sizes 8 --normalize-obs "
        f"--advantage-norm running --checkpoint-every {between_saves * _STEPS_EACH} --resume"
    )
    return [sys.executable, "-m", "jppo", "train", "Pendulum-v1", *options.split()]


def finish(command: list[str], folder: Path) -> None:
    subprocess.run(
        [*command, "--out", folder], check=True, stdout=subprocess.DEVNULL, timeout=_PATIENCE
    )


def interrupt(
    command: list[str],
    folder: Path,
    number: int,
    *,
    lines: int,
    in_a_save: bool = False,
    delay: float = 0,
) -> int:
    """Send the signal once the log has grown by `lines`, and then `delay` seconds have passed."""
    goal, deadline = _lines(folder) + lines, time.monotonic() + _PATIENCE
    with subprocess.Popen([*command, "--out", folder], stdout=subprocess.DEVNULL) as process:
        try:
            while _lines(folder) < goal or (in_a_save and not is_saving(folder)):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The run ended or hung before it could be interrupted.")
                time.sleep(0.001)
            time.sleep(delay)
            process.send_signal(number)
            return process.wait(_PATIENCE)
        finally:
            process.kill()


def is_saving(folder: Path) -> bool:
    return any(folder.glob("checkpoints/.draft-*"))


def differences(whole: Path, broken: Path) -> list[str]:
    """The names of what differs, by the bytes of the arrays, and of the log but its seconds."""
    import orbax.checkpoint as ocp

    def arrays(folder: Path) -> dict[str, bytes]:
        last = max(folder.glob("checkpoints/[0-9]*"), key=lambda path: int(path.name))
        stored = ocp.PyTreeCheckpointer().restore(last.absolute() / "state")
        step = json.loads((last / "checkpoint.json").read_text())["step"]
        found = {name: x.tobytes() for name, x in stored.items()}
        log = re.sub(rb'"seconds": [^,}]+', b"", (folder / "metrics.jsonl").read_bytes())
        return found | {"step": step, "log": log}

    ours, theirs = arrays(whole), arrays(broken)
    return [name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name)]


def _lines(folder: Path) -> int:
    log = folder / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    run, in_saves = command(800 * args.kills, between_saves=500), 0
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        finish(run, whole)
        for i in range(args.kills):
            moment = {"lines": random.randint(1, 500), "delay": random.uniform(0, 0.05)}
            status = interrupt(run, broken, signal.SIGKILL, in_a_save=i % 3 == 0, **moment)
            in_saves += is_saving(broken)
            print(
                f"kill {i + 1}: status {status} at line "
                f"{_lines(broken)}{', in a save' * is_saving(broken)}"
            )
        finish(run, broken)
        differing = differences(whole, broken)
        TABLE.add(args.kills, in_saves, _lines(broken), differing or "nothing")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
