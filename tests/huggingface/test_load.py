"""The plain model is the reference for every layout, and transformers is the reference for it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shardline.launch import generate
from shardline.model.batch import Batch
from shardline.model.errors import UserError
from shardline.model.huggingface.config import spec_from
from shardline.model.parameters import placed_weights
from shardline.model.stored import Part
from shardline.model.transformer import Transformer
from shardline.parallel.collectives import all_gather
from shardline.parallel.layout import Layout
from shardline.parallel.mesh import Mesh
from shardline.parallel.parallelize import parallelize
from shardline.parallel.workload import Workload
from shardline.train import rank
from shardline.train.checkpoint.store import open_checkpoint
from shardline.train.pretrained import Pretrained

from ..commands import column, in_process
from ..families import CONFIGS, LLAMA3_ROPE, SHAPE, theirs

REAL = ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"]
FINE_TUNE = ["data.path=text.txt", "data.seq_len=32", "train.batch_size=2", "train.compile=false", "eval.max_rows=2"]


def sharded_logits(device, folder, tokens):
    """And the number of values that this rank read for them."""
    origin, layout, read, found = Pretrained(folder), Layout(tp=2, pp=2, micro_batch_size=len(tokens)), [], []
    model = parallelize(Workload(origin.spec, tokens.shape[1], 1, "fp32", compile=False), layout, Mesh(layout, device))
    weights = origin.weights()
    with pytest.MonkeyPatch.context() as patch:
        unpatched = Part.read
        patch.setattr(Part, "read", lambda *args: read.append((values := unpatched(*args)).numel()) or values)
        weights.load(model.weights())
    assert sum(read) == sum(values.numel() for _, values in model.weights()) < origin.spec.parameter_count / 2

    def keep(head, args):
        found.append(head.logits(all_gather(args[0], head.group))[:, : head.real_rows].cpu().numpy())

    for stage in model.pipeline.stages.values():
        if stage.head:
            stage.head.register_forward_pre_hook(keep)
    with model.pipeline.inference():
        model.pipeline.forward(Batch.of(tokens).to(device))
    return found


@torch.no_grad()
def check_logits(run_on, folder):
    origin, reference = Pretrained(str(folder)), theirs(folder)
    tokens = torch.randint(origin.spec.vocab_size, (2, 200), generator=torch.Generator().manual_seed(0))
    expected = reference(tokens).logits
    assert origin.spec.parameter_count == reference.num_parameters()

    alone = Transformer(origin.spec)
    origin.weights().load(placed_weights(alone))
    shares = [torch.from_numpy(share) for own in run_on(4, sharded_logits, str(folder), tokens) for share in own]
    for logits in (alone.logits(Batch.of(tokens)), torch.cat(shares, dim=1).view_as(expected)):
        error = (logits - expected).abs().max() / expected.abs().max()
        print(f"largest difference: {error:.1e} of the largest logit")
        assert error < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_match_transformers(run_on, saved_model, name):
    check_logits(run_on, saved_model(name))


@pytest.mark.hub
@pytest.mark.parametrize("name", REAL)
def test_logits_of_real_weights_match_transformers(run_on, download, name):
    check_logits(run_on, download(name))


@pytest.mark.parametrize(
    "old, new",
    [
        ({"rope_type": "llama3", **LLAMA3_ROPE}, {"rope_type": "llama3", **LLAMA3_ROPE}),
        ({"type": "linear", "factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        (None, {"rope_type": "default"}),
    ],
)
def test_both_spellings_of_rope_read_the_same(old, new):
    base = {"model_type": "llama", **SHAPE}
    spec = spec_from(base | {"rope_theta": 777, "rope_scaling": old})
    assert spec == spec_from(base | {"rope_parameters": {"rope_theta": 777.0, **new}})
    assert spec.rope_theta == 777
    assert (spec.rope_scaling and spec.rope_scaling.factor) == new.get("factor")


@pytest.mark.parametrize(
    "change, named",
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}, "rope_type='yarn'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"sliding_window": 16}, "sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}, "layer_types"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ({"model_type": "gpt2", "activation_function": "gelu"}, "activation_function='gelu'"),
        ({"hidden_size": "wide"}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(UserError, match=named):
        spec_from({"model_type": "llama", **SHAPE} | change)


def edit_weights(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


def edit_config(**change):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))

    return edit


@pytest.mark.parametrize(
    "spoil, message",
    [
        (edit_weights(lambda all: all.pop("model.norm.weight")), "no tensor model.norm.weight"),
        (edit_weights(lambda all: all.update({"lm_head.bias": torch.ones(403)})), "does not describe: 'lm_head.bias'"),
        (edit_weights(lambda all: all.update({"lm_head.weight": torch.ones(403, 64).char()})), "lm_head.weight is I8"),
        (edit_config(intermediate_size=95), r"gate_proj.weight is BF16 \[96, 64\], and its config needs"),
        (edit_config(tie_word_embeddings=True), "lm_head.weight differs"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "Git LFS"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "Pickled weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "Set data.tokenizer"),
        (shutil.rmtree, "no config.json"),
    ],
)
def test_a_spoilt_folder_is_refused(workspace, saved_model, spoil, message):
    spoil(shutil.copytree(saved_model("llama2"), workspace / "model"))
    with pytest.raises(SystemExit, match=f"model.pretrained=./model: .*{message}"):
        in_process(generate.run, "model.pretrained=./model")


@pytest.mark.parametrize("override", ["model.layers=4", "model=gpt2", "model.norm_eps=0.1"])
def test_a_shape_that_contradicts_the_weights_is_refused(saved_model, override):
    with pytest.raises(SystemExit, match=r"model\.\w+=\S+ does not fit the weights"):
        in_process(generate.run, f"model.pretrained={saved_model('llama2')}", override)


def test_fine_tuning_starts_from_the_weights_in_fp32_even_in_an_empty_folder(workspace, saved_model):
    (workspace / "run").mkdir()
    source = Pretrained(str(saved_model("qwen3")))
    settings = ["run.dir=run", "train.steps=3", "optim.lr=1e-6", "train.precision=bf16"]
    in_process(rank.run, f"model.pretrained={source.name}", *FINE_TUNE, *settings)

    before, after, saved = Transformer(source.spec), Transformer(source.spec), open_checkpoint("", "run").weights()
    source.weights().load(placed_weights(before))
    saved.load(placed_weights(after))
    assert {saved.dtype(name) for name in saved.parts} == {torch.float32}
    assert "exp_avg/norm.weight" in saved.parts
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        assert 0 < (old - new).abs().max() < 1e-5, name


def test_a_fine_tuning_resumes_without_the_model_that_it_began_with(workspace, saved_model, capsys):
    shutil.copytree(saved_model("mistral"), "model")
    settings = ["model.pretrained=model", *FINE_TUNE, "train.steps=4", "model.rope_theta=99"]
    in_process(rank.run, *settings, "run.dir=whole")
    in_process(rank.run, *settings, "run.dir=parts", "train.stop_at=2")
    with pytest.raises(SystemExit, match=r"model\.pretrained was model and is now"):
        in_process(rank.run, *settings, "run.dir=parts", f"model.pretrained={saved_model('mistral')}")
    shutil.rmtree("model")
    capsys.readouterr()
    in_process(rank.run, *settings, "run.dir=parts")
    assert "Tokenising" not in capsys.readouterr().out
    assert column("parts", "loss") == column("whole", "loss")
    assert open_checkpoint("", "parts").spec.rope_theta == 99
