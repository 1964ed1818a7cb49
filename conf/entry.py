"""Where Hydra starts and stops: a command line goes in, and a typed Config comes out."""

import atexit
import gc
import importlib
import io
import os
import re
import sys
import time
from collections.abc import Callable

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from ..model.errors import UserError
from .convert import DEFAULTS, typed
from .inherit import SCHEMA_NAME
from .overrides import explain, quote_text
from .schema import Config

type Command = Callable[[Config], int | None]  # may return an exit code, if it has already said why
MISTAKES = (UserError, HydraException, MissingConfigException, OmegaConfBaseException, yaml.YAMLError)
LOCAL_RANK = re.compile(r"--local[_-]rank=")  # from the deepspeed launcher, which puts it in the environment too

# Hydra gets the defaults untyped, so that `typed` is the one place that checks, however a config was put together.
ConfigStore.instance().store(SCHEMA_NAME, DEFAULTS)


class _Presets(SearchPathPlugin):
    """Keeps our presets in reach when --config-path names the user's own folder."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append("shardline", "pkg://shardline.conf")


def run_command(command: Command) -> None:
    """Call `command` with the config of `sys.argv`, or once for each job of a sweep. A failed job stops no other."""
    Plugins.instance().register(_Presets)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # raise, instead of printing on every rank
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or a sample that the locale lacks is no error
    sweeping = bool({"--multirun", "-m"} & set(sys.argv))
    sys.argv[1:] = [quote_text(argument, sweeping) for argument in sys.argv[1:] if not LOCAL_RANK.match(argument)]
    failures: list[str | int] = []

    @hydra.main(config_path=None, config_name="shardline", version_base="1.3")
    def job(composed: DictConfig) -> None:
        try:
            failure = command(typed(composed))
        except MISTAKES as error:
            failure = _message(error)
        if failure:
            failures.append(failure)
        if sweeping and isinstance(failure, str):
            print(failure, file=sys.stderr)

    try:
        job()
    except MISTAKES as error:
        sys.exit(_message(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception:
        _let_the_first_rank_speak(seconds=3)  # this may only be the broken connection to it
        raise
    if failures:
        sys.exit(f"error: {len(failures)} of the sweep's jobs failed." if sweeping else failures[0])


def lazily(module: str) -> Command:
    """The `run` function of `module`, imported only once there is a valid config for it."""

    def run(config: Config) -> int | None:
        # torch's imports make very many objects that live for ever. Collecting among them slows the start, the exit,
        # and now and then a step.
        gc.disable()
        command = importlib.import_module(module).run
        gc.freeze()
        gc.enable()
        if "triton" in sys.modules:
            atexit.register(gc.unfreeze)  # or its bindings print every frozen object of theirs as a leak
        return command(config)

    return run


def _message(error: Exception) -> str:
    _let_the_first_rank_speak(seconds=30)  # it nearly always has the same message
    return f"error: {error if isinstance(error, UserError) else explain(error)}"


def _let_the_first_rank_speak(seconds: float) -> None:
    """Once a node's first rank has failed, torchrun ends the others before they repeat it."""
    if int(os.environ.get("LOCAL_RANK", 0)):
        time.sleep(seconds)
