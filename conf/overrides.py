"""Makes Hydra's overrides kinder: text stays text, and mistakes are explained."""

import difflib
import re
from dataclasses import fields
from typing import Any, cast

from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ..model.errors import listing
from .convert import DEFAULTS, flatten, literal
from .schema import Config

TYPES = {
    f"{section.name}.{setting.name}": setting.type
    for section in fields(Config)
    for setting in fields(cast(Any, section.type))
}
PROSE = (
    "generate.prompt",
    "generate.system",
    "data.prompt_prefix",
)  # not even `null` or `${...}` means anything in these


def quote_text(argument: str, sweeping: bool) -> str:
    """Hydra would refuse `données.txt` or `What?`, and read the folder `2027_01` as the number 202701."""
    key, equals, value = argument.partition("=")
    if not equals or TYPES.get(key) not in (str, str | None) or re.fullmatch(r"""(['"]).*\1""", value, re.DOTALL):
        return argument
    if key in PROSE:
        return f"{key}={QuotedString(literal(value), Quote.single).with_quotes()}"
    if sweeping and re.search(r"^\w+\(.*\)$|\$\{", value):  # commas here belong to choice(a,b) or ${f:a,b}
        return argument
    parts = value.split(",") if sweeping else [value]
    quoted = (part if part == "null" else QuotedString(part, Quote.single).with_quotes() for part in parts)
    return f"{key}={','.join(quoted)}"


def explain(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return f"Cannot read the override {error.override}. Write each setting as key=value."
    if isinstance(error, MissingConfigException):
        choices = f" Choose from: {listing(error.options)}." if error.options else ""
        return f"There is no config named {error.missing_cfg_file}.{choices}"
    if "No match in the defaults list" in str(error):
        return "This config fixes its groups. Override single keys, such as model.layers, optim.name or parallel.tp."
    cause = error if isinstance(error, OmegaConfBaseException) else error.__cause__ or error.__context__
    if not isinstance(cause, OmegaConfBaseException):
        return str(error)
    key = str(cause.full_key)
    if isinstance(cause, ConfigAttributeError | ConfigKeyError):
        known = [name for name, _ in flatten(DEFAULTS)]
        siblings = [name for name in known if name.startswith(key.split(".")[0] + ".")]
        close = difflib.get_close_matches(key, known, n=1, cutoff=0.75)
        guess = f" Did you mean {close[0]}?" if close else ""
        return f"There is no setting {key}.{guess} Choose from: {listing(siblings or DEFAULTS)}."
    fix = " Give a whole number, in digits." if TYPES.get(key) in (int, int | None) else ""
    return f"{key}: {str(cause).splitlines()[0]}.{fix}"
