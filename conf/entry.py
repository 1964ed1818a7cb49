"""Where Hydra starts and stops: a command line goes in, and a typed Config comes out."""

import difflib
import gc
import importlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from typing import Any, NoReturn, cast

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ..model.errors import UserError, listing
from .schema import Config

# From the sections' classes. An instance would have derived some of its values from the defaults of the others.
SCHEMA = OmegaConf.structured(Config(**{section.name: cast(Any, section.type) for section in fields(Config)}))
DEFAULTS = cast(dict[str, Any], OmegaConf.to_container(SCHEMA))
# Hydra gets them untyped, so that `_typed` is the one place that checks, however a config was put together.
ConfigStore.instance().store("shardline_schema", DEFAULTS)


class _Presets(SearchPathPlugin):
    """Keeps our presets in reach when --config-path names the user's own folder."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("shardline", "pkg://shardline.conf")


def run_command(command: Callable[[Config], None]) -> None:
    """Call `command` with the config of `sys.argv`, or once for each job of a sweep."""
    Plugins.instance().register(_Presets)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, instead of printing on every rank

    @hydra.main(config_path=None, config_name="shardline", version_base="1.3")
    def job(composed: DictConfig) -> None:
        try:
            command(_typed(composed))
        except UserError as error:
            _fail(str(error))

    try:
        job()
    except (HydraException, MissingConfigException, OmegaConfBaseException, yaml.YAMLError) as error:
        _fail(_explain(error))
    except KeyboardInterrupt:
        sys.exit(130)


def lazily(module: str) -> Callable[[Config], None]:
    """The `run` function of `module`, imported only once there is a valid config for it."""

    def run(config: Config) -> None:
        # torch's imports make very many objects that live for ever. Collecting among them slows the start, the exit,
        # and now and then a step.
        gc.disable()
        command = importlib.import_module(module).run
        gc.freeze()
        gc.enable()
        command(config)

    return run


def config_from(settings: dict[str, Any]) -> Config:
    return _typed(OmegaConf.create(_escaped(settings)))


def to_yaml(config: Config) -> str:
    """A config file that stands alone: `--config-dir` and `--config-name` can run it again."""
    return OmegaConf.to_yaml({"defaults": ["shardline", "_self_"], **_escaped(asdict(config))})


def flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _escaped(value: Any) -> Any:
    """Text that is already resolved must not be taken for an interpolation again."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _typed(composed: object) -> Config:
    return cast(Config, OmegaConf.to_object(OmegaConf.merge(SCHEMA, composed)))


def _explain(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return f"Cannot read the override {error.override}. Write key=value, and quote free text twice: key=\"'a, b'\"."
    if isinstance(error, MissingConfigException):
        choices = f" Choose from: {listing(error.options)}." if error.options else ""
        return f"There is no config named {error.missing_cfg_file}.{choices}"
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error.__context__
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        key = str(cause.full_key)
        known = [name for name, _ in flatten(DEFAULTS)]
        siblings = [name for name in known if name.startswith(key.split(".")[0] + ".")]
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.75)
        guess = f" Did you mean {close[0]}?" if close else ""
        return f"There is no setting {key}.{guess} Choose from: {listing(siblings or DEFAULTS)}."
    if isinstance(cause, OmegaConfBaseException):
        return f"{cause.full_key}: {str(cause).splitlines()[0]}."
    return str(error)


def _fail(message: str) -> NoReturn:
    if int(os.environ.get("LOCAL_RANK", 0)):
        # Nearly always, the node's first rank has the same message, and torchrun ends us once that rank has exited.
        time.sleep(30)
    sys.exit(f"error: {message}")
