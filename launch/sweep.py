"""Gives each job of a --multirun sweep a folder of its own."""

import sys
from pathlib import Path
from urllib.parse import quote

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode


def job_dir(run_dir: Path) -> Path:
    """In a sweep, a subfolder named after the swept values: one that gains values resumes the jobs that it had."""
    hydra = HydraConfig.get()
    if hydra.mode != RunMode.MULTIRUN:
        return run_dir
    parse = OverridesParser.create().parse_override
    typed = [argument for argument in sys.argv[1:] if "=" in argument and not argument.startswith("-")]
    typed += [f"{key}={values}" for key, values in (hydra.sweeper.get("params") or {}).items()]
    swept = {override.key_or_group for override in map(parse, typed) if override.is_sweep_override()}
    own = [override for override in map(parse, hydra.overrides.task) if override.key_or_group in swept - {"run.dir"}]
    names = (f"{override.key_or_group}-{override.value()}" for override in own)
    return run_dir.joinpath(*(quote(name, safe="") for name in names))
