"""Between logical parameters and the tensors in Hugging Face's files."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from safetensors import SafetensorError, safe_open

from ..errors import UserError, listing
from ..parameters import Piece, logical_parameters
from ..spec import ModelSpec
from ..stored import Part, StoredTensors

# For each word of our names, theirs.
LLAMA_WORDS = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "out": "o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn": "mlp",
    "norm": "model.norm",
    "head": "lm_head",
} | {name: f"{name}_proj" for name in ("q", "k", "v", "gate", "up", "down")}
GPT2_WORDS = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "blocks": "transformer.h",
    "attention_norm": "ln_1",
    "attention": "attn",
    **dict.fromkeys("qkv", "c_attn"),
    **dict.fromkeys(("out", "down"), "c_proj"),
    "ffn_norm": "ln_2",
    "ffn": "mlp",
    "up": "c_fc",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
BERT_WORDS = {
    "embedding": "bert.embeddings.word_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "token_types": "bert.embeddings.token_type_embeddings",
    "embedding_norm": "bert.embeddings.LayerNorm",
    "blocks": "bert.encoder.layer",
    **{"q": "self.query", "k": "self.key", "v": "self.value", "out": "output.dense"},
    "attention_norm": "attention.output.LayerNorm",
    **{"ffn": "", "up": "intermediate.dense", "down": "output.dense"},
    "ffn_norm": "output.LayerNorm",
    "transform": "cls.predictions.transform",
    "norm": "LayerNorm",
}
BERT_HEAD = {"head.weight": "cls.predictions.decoder.weight", "head.bias": "cls.predictions.bias"}
T5_WORDS = {
    "embedding": "shared",
    "relative": "decoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "encoder_relative": "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    "attention_norm": "layer.0.layer_norm",
    "attention": "layer.0.SelfAttention",
    "cross_norm": "layer.1.layer_norm",
    "cross": "layer.1.EncDecAttention",
    **{"out": "o", "gate": "wi_0", "down": "wo"},
    "encoder_norm": "encoder.final_layer_norm",
    "norm": "decoder.final_layer_norm",
    "head": "lm_head",
}
# Other names under which files may hold a tensor, or a copy of it.
COPIES = {
    "shared.weight": ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight"],
    "cls.predictions.bias": ["cls.predictions.decoder.bias"],
}
# Constants that older files store, a table that T5 never reads, and BERT's layers for whole sentences.
UNUSED = re.compile(
    r"\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq|position_ids)$"
    r"|EncDecAttention\.relative_attention_bias|^bert\.pooler\.|^cls\.seq_relationship\."
)
FLOATS = ("F64", "F32", "F16", "BF16")


@dataclass
class TheirTensor:
    """Logical parameters joined by rows. GPT-2 stores the transpose of that."""

    transposed: bool
    pieces: list[Piece] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return sum(piece.shape[0] for piece in self.pieces)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = (self.rows, *self.pieces[0].shape[1:])
        return shape[::-1] if self.transposed else shape


def their_tensors(spec: ModelSpec) -> dict[str, TheirTensor]:
    gpt2, tensors = spec.family == "gpt2", {}
    for piece in logical_parameters(spec):
        key = _their_name(spec, piece.name)
        tensor = tensors.setdefault(key, TheirTensor(gpt2 and piece.name.startswith("blocks") and len(piece.shape) > 1))
        tensor.pieces.append(replace(piece, row=tensor.rows))
    return tensors


def exported_tensors(spec: ModelSpec) -> dict[str, TheirTensor]:
    """An untied BERT has its head's bias under two names, and transformers 4 and 5 each compute with another."""
    tensors, bias = their_tensors(spec), BERT_HEAD["head.bias"]
    if bias in tensors and not spec.tie_embeddings:
        tensors |= dict.fromkeys(COPIES[bias], tensors[bias])
    return tensors


def _their_name(spec: ModelSpec, name: str) -> str:
    family, words = spec.family or "", name.split(".")
    theirs = {"gpt2": GPT2_WORDS, "bert": BERT_WORDS, "t5": T5_WORDS}.get(family, LLAMA_WORDS)
    if family == "bert" and name in BERT_HEAD:
        return BERT_HEAD[name]
    if family == "t5" and words[0] == "blocks":
        number = int(words[1]) - spec.encoder_layers
        stack, words[1], ffn = ("encoder", words[1], "layer.1") if number < 0 else ("decoder", str(number), "layer.2")
        theirs = theirs | {"blocks": f"{stack}.block", "ffn": f"{ffn}.DenseReluDense", "ffn_norm": f"{ffn}.layer_norm"}
        theirs["up"] = "wi_1" if "gate" in spec.up_widths else "wi"
    return ".".join(filter(None, (theirs.get(word, word) for word in words)))


def index_files(files: list[Path], spec: ModelSpec) -> StoredTensors:
    """From their headers. They must hold what `spec` describes, and nothing else."""
    found, parts = _headers(files), {}
    for key, tensor in their_tensors(spec).items():
        spellings = [key, key.removeprefix("transformer.").removeprefix("model.")]  # as a bare base model saves them
        spellings += [key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"), *COPIES.get(key, ())]
        if spec.tie_embeddings and tensor.pieces[0].name == "embedding.weight":
            spellings.append(_their_name(spec, "head.weight"))
        copies = [(name, *found.pop(name)) for name in dict.fromkeys(spellings) if name in found]
        if not copies:
            raise UserError(f"its files have no tensor {key}.")
        for _, _, shape, dtype in copies:
            if shape != tensor.shape or dtype not in FLOATS:
                raise UserError(f"{key} is {dtype} {list(shape)}, and its config needs floats of {list(tensor.shape)}.")
        for piece in tensor.pieces:
            first, *others = (Part(piece, file, name, tensor.transposed) for name, file, *_ in copies)
            sample = (slice(0, 1024), *(slice(0, length) for length in piece.shape[1:]))
            if any(not first.read(sample).equal(other.read(sample)) for other in others):
                raise UserError(
                    f"{copies[-1][0]} differs from {key}. If that is the head, set tie_word_embeddings to false."
                )
            parts[piece.name] = [first]
    if unknown := [key for key in found if not UNUSED.search(key)]:
        raise UserError(f"its files hold tensors that its config does not describe: {listing(map(repr, unknown[:5]))}.")
    return StoredTensors(parts)


def _headers(files: list[Path]) -> dict[str, tuple[Path, tuple[int, ...], str]]:
    found = {}
    for path in files:
        try:
            with safe_open(path, "pt") as file:
                for key in file.offset_keys():
                    found[key] = path, tuple(file.get_slice(key).get_shape()), file.get_slice(key).get_dtype()
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} cannot be read ({error}). Download it again; in a clone, with Git LFS.") from error
    return found
