"""Someone else's model, in Hugging Face's format."""

from dataclasses import replace
from pathlib import Path

from ..model.errors import UserError, blaming
from ..model.huggingface.config import spec_from
from ..model.huggingface.weights import index_files
from ..model.stored import StoredTensors
from .agreement import require_same_contents
from .data.tokenizer import HuggingFaceTokenizer, Tokenizer
from .folder import holds_run
from .hub import find_file, read_json
from .team import Team


class Pretrained:
    """Reads the config at once, so that what cannot be used is refused before any weights are downloaded."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.label = f"model.pretrained={name}"
        with blaming(self.label):
            config = read_json(name, "config.json")
            if config is None:
                advice = "Give a model's folder, or its id if the hub is in reach."
                of_a_run = " For a run of shardline, use run.dir or train.init_from." * holds_run(Path(name))
                raise UserError(f"no config.json is there. {advice}{of_a_run}")
            self.spec = replace(spec_from(config), pretrained=name)
        assert self.spec.max_positions
        self.context = self.spec.max_positions
        folder = Path(name).expanduser()
        self.identity = str(folder.resolve()) if folder.is_dir() else name

    def tokenizer(self) -> Tokenizer:
        with blaming(self.label):
            return HuggingFaceTokenizer.load(self.name)

    def checked_weights(self, team: Team) -> StoredTensors:
        weights = team.one_per_machine_first(self.weights)
        if team.size > 1:
            require_same_contents(team, {self.label: weights.fingerprint()})
        return weights

    def weights(self) -> StoredTensors:
        with blaming(self.label):
            return index_files(self._files(), self.spec)

    def _files(self) -> list[Path]:
        if single := find_file(self.name, "model.safetensors"):
            return [single]
        index = read_json(self.name, "model.safetensors.index.json")
        if not index:
            raise UserError(
                "no model.safetensors is there, whole or sharded. Pickled weights (.bin, .pth) can run code, and are "
                "not read: save them again with transformers."
            )
        files = []
        for name in sorted(set(index.get("weight_map", {}).values())):
            if not (file := find_file(self.name, name)):
                raise UserError(f"its index names {name!r}, which is missing.")
            files.append(file)
        return files
