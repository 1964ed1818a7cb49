"""Takes settings over from a model or an earlier run, except those that the user has stated."""

from dataclasses import fields, replace
from importlib.resources import files
from typing import Any, TypeVar

import yaml
from hydra.core.hydra_config import HydraConfig

from .convert import typed

Section = TypeVar("Section")


def stated(name: str, section: Any) -> set[str]:
    """A section's settings that are on the command line, or differ from the defaults. A saved config states all."""
    keys = {setting.name for setting in fields(section)}
    hydra = HydraConfig.get()
    if "model" not in hydra.runtime.choices:
        return keys
    tiny = yaml.safe_load((files("shardline.conf") / "model/tiny.yaml").read_text())
    defaults = getattr(typed({"model": tiny}), name)
    typed_keys = {tuple(override.lstrip("+").partition("=")[0].split(".")[:2]) for override in hydra.overrides.task}
    return {key for key in keys if (name, key) in typed_keys or getattr(section, key) != getattr(defaults, key)}


def inherit(section: Section, base: Section, keep: set[str]) -> Section:
    """`base`, with the `keep` settings of `section`."""
    return replace(base, **{key: getattr(section, key) for key in keep})  # pyright: ignore[reportArgumentType]
