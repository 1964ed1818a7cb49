"""Between the typed Config and untyped forms of it."""

import re
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any, cast

from omegaconf import OmegaConf

from .schema import Config

# From the sections' classes. An instance would have derived some of its values from the defaults of the others.
SCHEMA = OmegaConf.structured(Config(**{section.name: cast(Any, section.type) for section in fields(Config)}))
DEFAULTS = cast(dict[str, Any], OmegaConf.to_container(SCHEMA))
FOR_PLANNING = ("cluster", "plan")  # a layout that has been chosen needs neither
SAVED_HEADER = "# The settings of a shardline run, as resolved.\n"


def typed(composed: object) -> Config:
    return cast(Config, OmegaConf.to_object(OmegaConf.merge(SCHEMA, composed)))


def config_from(settings: dict[str, Any]) -> Config:
    return typed(OmegaConf.create(literal(settings)))


def to_yaml(config: Config) -> str:
    """A config file that `--config-dir` and `--config-name` can run again."""
    settings = {name: section for name, section in asdict(config).items() if name not in FOR_PLANNING}
    return SAVED_HEADER + OmegaConf.to_yaml({"defaults": ["no_presets", "_self_"], **literal(settings)})


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def literal(value: Any) -> Any:
    """Escapes text, so that no part of it is taken for an interpolation."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
