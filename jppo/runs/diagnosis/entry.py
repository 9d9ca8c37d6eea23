"""`diagnose`: what kept a run from learning."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import Any

from jppo.runs.diagnosis.causes import findings_of
from jppo.runs.diagnosis.evidence import read_evidence
from jppo.runs.diagnosis.finding import Finding


def diagnose(result: Any) -> list[Finding]:
    """What has kept a run from learning, likeliest cause first. A sound run gets an empty list.

    It reads the run's metrics and its last state, and runs nothing. It can't know what return is
    possible, so a policy that has settled on a poor one for no visible reason gets no finding.

    Args:
        result: The result or the folder of a run or of a sweep.
    """
    runs = read_evidence(result)
    return [dataclasses.replace(x, run=run.index) for run in runs for x in findings_of(run)]


def as_lines(findings: Sequence[Finding]) -> list[str]:
    return [textwrap.fill(f"- {finding}", 100, subsequent_indent="  ") for finding in findings]
