"""Files of a Hugging Face model, from a folder or the hub."""

import json
from pathlib import Path
from typing import Any

from ..model.errors import UserError, first_line


def find_file(model: str, name: str) -> Path | None:
    """Downloads it if need be. None if the model has no such file, or if the hub cannot be asked."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder / name if (folder / name).exists() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except (errors.EntryNotFoundError, errors.HFValidationError):
        return None
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            "it is no folder, and no model on the hub that you may read. For a gated or private one, `hf auth login`."
        ) from error
    except OSError as error:
        raise UserError(f"{name} cannot be downloaded: {first_line(error)}") from error


def read_json(model: str, name: str) -> dict[str, Any] | None:
    file = find_file(model, name)
    try:
        return file and dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{file} cannot be read as a JSON object: {error}") from error
