"""`Tuned`: what a search has found, and the config file that it writes."""

import dataclasses
import io
import math
import statistics
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML

from jppo.config.config import Config
from jppo.config.fields import FIELDS
from jppo.config.plain import from_json, to_json, to_plain
from jppo.experiments.specs import Spec, as_text, shown


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Tuned:
    """What `tune` gives. `print` shows it.

    Attributes:
        config: The best one.
        parts: The objects that go with it, as in `run(tuned.config, **tuned.parts)`. An algorithm
            of your own has its tuned hyperparameters here.
        setting: The values that were tuned. It is empty if none beat the config that was given.
        score: Its mean on seeds that had no part in the search.
        scores: That of each of those seeds.
        untuned: The mean of the config that was given, on the same seeds, or NaN if there was no
            time for that.
        is_over_limit: Whether it exceeds a cost limit, as all that were confirmed then do.
        trials: A pandas table with a row for each trial.
    """

    config: Config
    parts: dict[str, Any]
    setting: dict[str, Any]
    score: float
    scores: list[float]
    untuned: float
    is_over_limit: bool
    trials: Any

    def __repr__(self) -> str:
        known = [x for x in self.scores if not math.isnan(x)]
        error = f" ± {statistics.stdev(known) / len(known) ** 0.5:.2g}" if known[1:] else ""
        before = "" if math.isnan(self.untuned) else f", and {self.untuned:.4g} untuned"
        before += ". It is over its cost limit" * self.is_over_limit
        best = as_text({name: shown(x) for name, x in self.setting.items()})
        return (
            f"The best of {len(self.trials):,} trials scores {self.score:.4g}{error} on "
            f"{len(self.scores)} new seeds{before}.\n{best or 'It is the config that was given.'}"
        )


def config_file(spec: Spec, setting: Mapping[str, Any]) -> bytes:
    """YAML with every field, so that later defaults don't change it. The tuned ones come first."""
    asked = vars(spec.config) | spec.config._asked
    names = dict.fromkeys(name for name in (*setting, *FIELDS) if name in FIELDS)
    lacking = [name for name in names if "'$object'" in repr(to_plain(asked[name]))]
    fields = {name: from_json(to_json(asked[name])) for name in names if name not in lacking}
    lacking += [*spec.parts.names(), *["env_params"] * (spec.env_params is not None)]
    own = spec.parts.algorithm.hyperparams if spec.parts.algorithm else {}
    lines = [f"A file holds no code. Give these again: {', '.join(lacking)}."] * bool(lacking)
    lines += [f"--hyperparam {name}={own[name]}" for name in setting if name in own]
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.representer.sort_base_mapping_type_on_output = None, False
    yaml.version = (1, 1)  # so that text such as "no" is quoted
    yaml.dump(fields, text)
    comments = "".join(f"# {' '.join(line.split())}\n" for line in lines)
    return (comments + text.getvalue().partition("---\n")[2]).encode()
