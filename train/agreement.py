"""Machines with different settings, data or weights would train on without a word. These checks stop them."""

import time
import uuid
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..conf.convert import flatten
from ..conf.schema import Config
from ..model.errors import UserError
from .team import Team

LEADER_DECIDES = ("run.dir", "wandb.")  # often made from ${now:...}, which differs among ranks
VISIBLE_WITHIN = 10  # seconds, for a new file on a network file system


def require_same_settings(team: Team, config: Config) -> None:
    settings = {key: value for key, value in flatten(asdict(config)) if not key.startswith(LEADER_DECIDES)}
    settings |= {f"the version of {name}": version(name) for name in ("shardline", "torch")}
    if differences := _differences(team, settings):
        rank, own, leaders = differences
        keys = [key for key in leaders | own if own.get(key) != leaders.get(key)]
        told = "; ".join(f"{key} is {leaders.get(key)} on rank 0 and {own.get(key)} on rank {rank}" for key in keys)
        raise UserError(f"The ranks disagree: {told}. Start the same command on every machine.")


def require_same_contents(team: Team, fingerprints: dict[str, str]) -> None:
    """`fingerprints` are by the setting that names what they are of."""
    if differences := _differences(team, fingerprints):
        rank, own, leaders = differences
        label = next(key for key in leaders | own if own.get(key) != leaders.get(key))
        raise UserError(
            f"{label} has other contents on rank {rank} than on rank 0. Give every machine the same files, or put them "
            "on shared storage."
        )


def require_shared(team: Team, run_dir: Path) -> None:
    """Every rank writes its part of a checkpoint there, and reads any part."""
    probe = team.from_leader(lambda: run_dir / f".shared-{uuid.uuid4().hex}")
    team.from_leader(probe.touch)
    seen = team.each(lambda: _appears(probe))
    team.from_leader(probe.unlink)
    if not all(seen):
        raise UserError(
            f"run.dir={run_dir} is not the same folder for rank {seen.index(False)} as for rank 0. Put it on storage "
            "that all machines share, under the same path."
        )


def _differences(team: Team, own: dict[str, Any]) -> tuple[int, dict[str, Any], dict[str, Any]] | None:
    """The first rank whose values are not the leader's, with both."""
    leaders = team.from_leader(lambda: own)
    return next(filter(None, team.each(lambda: None if own == leaders else (team.rank, own, leaders))), None)


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + VISIBLE_WITHIN
    while time.monotonic() < deadline:
        with suppress(OSError):
            if file in file.parent.iterdir():  # NFS would remember that a name looked up too early was missing
                return True
        time.sleep(0.2)
    return False
