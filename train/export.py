"""A model as a Hugging Face folder, written a file at a time."""

import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file

from ..model.errors import UserError, first_line, listing
from ..model.huggingface.config import config_of
from ..model.huggingface.weights import TheirTensor, exported_tensors
from ..model.parameters import place
from ..model.spec import ModelSpec
from ..model.stored import StoredTensors
from .data.chat import end_tokens
from .data.tokenizer import GENERATION_CONFIG, HuggingFaceTokenizer, Tokenizer
from .disk import share_like_its_folder, sync, write_files

FILE_BYTES = 2**30  # at most, unless one tensor is larger. This is what bounds the memory
PARTIAL = ".shardline-partial"
RECEIPT = ".shardline-export"  # says what was exported, and which files that made


def require_nothing_to_lose(folder: Path, source: str) -> None:
    """Only an earlier export of the same `source`, untouched since, may be replaced."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"export.dir={folder} is a file. Choose a new folder.")
    receipt, names = folder / RECEIPT, [entry.name for entry in _entries(folder)]
    if names and not (receipt.is_file() and receipt.read_bytes() == _receipt(folder, source)):
        raise UserError(
            f"export.dir={folder} holds something other than an untouched export of this model: "
            f"{listing(map(repr, names[:5]))}{', ...' * (len(names) > 5)}. Choose a new folder, or delete this one."
        )


def export(
    folder: Path, source: str, spec: ModelSpec, weights: StoredTensors, tokenizer: Tokenizer, dtype: torch.dtype | None
) -> None:
    """Without a `dtype`, each tensor keeps its own. Nothing in `folder` changes until every file is complete."""
    config, new = config_of(spec), not folder.exists()
    tensors = exported_tensors(replace(spec, family=config["model_type"]))
    dtypes = {key: dtype or weights.dtype(tensor.pieces[0].name) for key, tensor in tensors.items()}
    partial = folder / f"{PARTIAL}-{uuid.uuid4().hex[:8]}"  # inside, since the folder may be a mount of its own
    try:
        write_files(partial, tokenizer.files() | _configs(config, tokenizer, next(iter(dtypes.values()))))
        _require_same_tokens(partial, tokenizer, config["model_type"])
        _write_weights(partial, tensors, dtypes, weights)
        (partial / RECEIPT).write_bytes(_receipt(partial, source))
        require_nothing_to_lose(folder, source)  # again, because writing took a while
        sync(*partial.rglob("*"))
        for old in _entries(folder):
            old.replace(partial / f".old-{old.name}")
        for file in sorted(partial.iterdir(), key=lambda file: file.name == "config.json"):  # which makes it a model
            if not file.name.startswith(".old-"):
                file.replace(folder / file.name)
        sync(folder)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot write export.dir={folder}: {first_line(error)}") from error
    finally:
        for each in folder.glob(f"{PARTIAL}-*"):  # those of killed exports too
            shutil.rmtree(each, ignore_errors=True)
        if new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def frame_and_pad(tokenizer: Tokenizer) -> None:
    """In training, each of an encoder's texts ended in an EOS. transformers gives it whatever the tokenizer makes."""
    from tokenizers.processors import TemplateProcessing

    theirs = tokenizer.huggingface
    if theirs("a").input_ids[-1] != tokenizer.eos:
        ids = [*tokenizer.start, tokenizer.eos]
        *start, eos = names = theirs.convert_ids_to_tokens(ids)
        single, special = [*start, "$A", eos], list(dict(zip(names, ids, strict=True)).items())
        theirs.backend_tokenizer.post_processor = TemplateProcessing(single, [*single, "$B", eos], special)
    theirs.pad_token = theirs.pad_token or theirs.convert_ids_to_tokens(tokenizer.eos)


def _require_same_tokens(folder: Path, tokenizer: Tokenizer, family: str) -> None:
    """For some families, AutoTokenizer keeps the vocabulary and puts that family's own rules in place of the saved."""
    loaded = HuggingFaceTokenizer.load(str(folder))
    loaded.parse_special_tokens = tokenizer.parse_special_tokens
    words = [tokenizer.decode([token]) for token in range(0, tokenizer.size, tokenizer.size // 2000 + 1)]
    texts = [*words, "".join(words)]
    framed_alike = loaded.huggingface("a").input_ids == tokenizer.huggingface("a").input_ids
    if not framed_alike or not all(map(np.array_equal, tokenizer.encode(texts), loaded.encode(texts))):
        raise UserError(
            f"This model fits only transformers' {family}, for which AutoTokenizer would cut text into other tokens "
            f"than the model was trained on. Such a model needs a {family} model's tokenizer as data.tokenizer."
        )


def _configs(config: dict[str, Any], tokenizer: Tokenizer, dtype: torch.dtype) -> dict[str, bytes]:
    ends, name = end_tokens(tokenizer), str(dtype).removeprefix("torch.")
    ids = {"bos_token_id": tokenizer.huggingface.bos_token_id, "eos_token_id": ends if len(ends) > 1 else ends[0]}
    pad = tokenizer.huggingface.pad_token_id
    generation = {"pad_token_id": tokenizer.eos if pad is None else pad} | tokenizer.generation
    generation.pop("_from_model_config", None)  # which would let transformers make it anew
    if "decoder_start_token_id" in config:
        ids |= {"decoder_start_token_id": config["decoder_start_token_id"], "pad_token_id": generation["pad_token_id"]}
    generation |= ids
    written = {"config.json": config | ids | {"dtype": name, "torch_dtype": name}, GENERATION_CONFIG: generation}
    return {file: json.dumps(content, indent=2).encode() for file, content in written.items()}


def _write_weights(
    folder: Path, tensors: dict[str, TheirTensor], dtypes: dict[str, torch.dtype], weights: StoredTensors
) -> None:
    sizes = {key: math.prod(tensor.shape) * dtypes[key].itemsize for key, tensor in tensors.items()}
    groups, files = list(_groups(sizes)), {}
    for number, keys in enumerate(groups, 1):
        name = f"model-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else "model.safetensors"
        save_file({key: _read(tensors[key], dtypes[key], weights) for key in keys}, folder / name, {"format": "pt"})
        share_like_its_folder(folder / name)
        files |= dict.fromkeys(keys, name)
    if len(groups) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _groups(sizes: dict[str, int]) -> Iterator[list[str]]:
    group, total = [], 0
    for key, size in sizes.items():
        if group and total + size > FILE_BYTES:
            yield group
            group, total = [], 0
        group.append(key)
        total += size
    yield group


def _read(tensor: TheirTensor, dtype: torch.dtype, weights: StoredTensors) -> torch.Tensor:
    values = torch.empty(tensor.shape, dtype=dtype)
    weights.load(place(tensor.pieces, values.T if tensor.transposed else values))
    return values


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.glob("*") if not entry.name.startswith((RECEIPT, PARTIAL)))


def _receipt(folder: Path, source: str) -> bytes:
    entries = {entry.name: entry.lstat() for entry in _entries(folder)}
    files = {name: [stat.st_size, stat.st_mtime_ns] for name, stat in sorted(entries.items())}
    return json.dumps({"source": xxhash.xxh3_64_hexdigest(os.fsencode(source)), "files": files}).encode()
