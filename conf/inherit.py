"""Takes settings over from a model or an earlier run, except those that the user has stated."""

from dataclasses import replace
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from .convert import DEFAULTS

SCHEMA_NAME = "shardline_schema"
UNSTATED = "(unstated)"


def stated(section: str) -> set[str]:
    """Its keys that the command line or a config file sets, even to their defaults. A saved config sets them all."""
    job, store = HydraConfig.get(), ConfigStore.instance()
    overrides = list(job.overrides.task)
    if job.runtime.choices.get("model") == "tiny":  # the default, which nobody has asked for
        overrides = [each for each in overrides if not each.startswith("model=")] + ["~model"]
    store.store(SCHEMA_NAME, DEFAULTS | {section: dict.fromkeys(DEFAULTS[section], UNSTATED)})
    try:
        composed: Any = OmegaConf.to_container(hydra.compose(job.job.config_name, overrides))
    finally:
        store.store(SCHEMA_NAME, DEFAULTS)
    return {key for key, value in composed[section].items() if value != UNSTATED}


def inherit[Section](section: Section, base: Section, keep: set[str]) -> Section:
    """`base`, with the `keep` settings of `section`."""
    return replace(base, **{key: getattr(section, key) for key in keep})  # pyright: ignore[reportArgumentType]
