from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from shardline.launch import generate as command
from shardline.model.batch import Batch
from shardline.model.generate import Decoder, draw, generate
from shardline.model.sampling import Sampling
from shardline.parallel.decoder import decoding
from shardline.parallel.layout import Layout
from shardline.train import continuation
from shardline.train.data.dataset import make_tokenizer

from ..commands import column, compose, in_process, printed_by, train_here
from ..families import sentencepiece, their_tokenizer, theirs
from ..parallel.harness import Case, build_engine
from ..parallel.test_equivalence import MQA, NINE_HEADS
from ..samples import GPT2, plain_model

GREEDY = ["generate.temperature=0", "generate.max_new_tokens=64"]
PROMPT = "A class can implement certain operations that are invoked by special syntax"
PROMPTS = [PROMPT, "One", "naïve 007", "Why not?"]


def check_greedy(folder, capsys, chat=False, asked=PROMPT):
    tokenizer, messages = their_tokenizer(folder), [{"role": "user", "content": asked}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) if chat else asked
    prompt, model = tokenizer(text, return_tensors="pt"), theirs(folder)
    unused = list(range(len(tokenizer), model.config.vocab_size)) or None
    ends = [0, 2] if tokenizer.chat_template else tokenizer.eos_token_id  # in the random models, 2 ends a turn
    expected = model.generate(**prompt, do_sample=False, max_new_tokens=64, suppress_tokens=unused, eos_token_id=ends)
    expected = expected[0, prompt.input_ids.shape[1] :].tolist()

    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardline.model.generate.draw", lambda *args: seen.append(draw(*args)) or seen[-1])
        settings = [f"model.pretrained={folder}", f"generate.prompt={asked}", f"generate.chat={chat}", *GREEDY]
        printed = printed_by(command, capsys, *settings)
    assert seen == expected
    assert printed == continuation.printable(tokenizer.decode(expected, skip_special_tokens=True)) + "\n"
    return len(seen)


@pytest.mark.parametrize("name", ["llama3", "mistral", "qwen3", "gpt2"])
def test_greedy_tokens_are_those_of_transformers(saved_model, capsys, name):
    # A random model may end a text at any token.
    assert max(check_greedy(saved_model(name), capsys, asked=asked) for asked in PROMPTS) > 40


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_with_real_weights_too(download, capsys, name):
    assert check_greedy(download(name), capsys) == 64


def test_and_through_the_chat_template(saved_model, capsys):
    assert max(check_greedy(saved_model("llama3"), capsys, chat=True, asked=asked) for asked in PROMPTS) > 10


@pytest.mark.parametrize("top_k, top_p", [(None, 1.0), (3, 1.0), (None, 0.6), (5, 0.9), (1, 1.0), (99, 0.01)])
def test_tokens_are_drawn_as_often_as_transformers_would(top_k, top_p):
    generator = torch.Generator().manual_seed(0)
    logits, sampling = torch.randn(12, generator=generator), Sampling(temperature=0.7, top_k=top_k, top_p=top_p)
    warped = logits[None]
    for warp in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 12), TopPLogitsWarper(top_p)):
        warped = warp(None, warped)
    expected = warped[0].softmax(0)
    counts = Counter(draw(logits, sampling, generator) for _ in range(4000))
    assert set(counts) == set(expected.nonzero().flatten().tolist())
    assert [counts[token] / 4000 for token in range(12)] == pytest.approx(expected.tolist(), abs=0.025)


def test_the_seed_decides_the_sample(saved_model, capsys):
    settings = [f"model.pretrained={saved_model('llama2')}", "generate.max_new_tokens=20"]
    one, again, other = (printed_by(command, capsys, *settings, f"generate.seed={seed}") for seed in (1, 1, 2))
    assert one == again != other


@torch.no_grad()
def test_past_the_context_the_older_half_is_forgotten():
    model, seen = plain_model(GPT2), [1, 2, 3]
    for token in generate(Decoder.of(model), seen.copy(), Sampling(30, temperature=0), context=8, vocab_size=257):
        seen = seen[-4:] if len(seen) > 8 else seen
        assert token == plain_model(GPT2).logits(Batch.of(torch.tensor([seen])))[0, -1].argmax()
        seen.append(token)


def sample(decoder):
    return list(generate(decoder, [5, 6, 7], Sampling(max_new_tokens=24, seed=3), context=20, vocab_size=257))


def sample_sharded(device, case):
    with decoding(build_engine(device, case).model) as decoder:
        return sample(decoder)


@pytest.mark.parametrize(
    "case",
    [
        Case(NINE_HEADS, Layout(tp=2, pp=2, dp=2, zero=3, unit_entries=0)),
        Case(MQA, Layout(tp=2, dp=2, unit_entries=0, recompute="full")),
        Case(GPT2, Layout(tp=2, pp=2, schedule="interleaved")),
        Case(GPT2, Layout(pp=2, dp=2, schedule="zero_bubble")),
        Case(MQA, Layout(tp=2, cp=2, dp=2, spread_vocabulary=True)),
    ],
)
def test_every_layout_draws_the_same_sample(run_on, case):
    expected = sample(Decoder.of(plain_model(case.spec)))
    assert run_on(case.layout.ranks, sample_sharded, case) == [expected] * case.layout.ranks


def test_training_logs_the_sample_that_generate_prints_and_trains_the_same(workspace, capsys):
    settings = ["generate.prompt=The", "generate.max_new_tokens=9", "generate.top_k=3"]
    train_here("run.dir=plain", "model.dropout=0.1")
    train_here("run.dir=run", "model.dropout=0.1", "eval.sample=true", "eval.every=3", *settings)
    assert column("run", "loss") == column("plain", "loss")
    samples = column("run", "sample")
    assert [sample is not None for sample in samples] == [False, False, True] * 2
    assert continuation.printable(samples[-1]) + "\n" == printed_by(command, capsys, "run.dir=run", *settings)


@pytest.mark.parametrize(
    "overrides, written, expected",
    [
        ([], [*"é文".encode(), 256, 65], ["é", "文"]),
        ([], [65, 0xE6], ["A", "\ufffd"]),
        (["generate.chat=true", "data.chat_template=chatml"], list(b"ab<|im_end|>cd"), ["a", "b"]),
    ],
)
def test_text_streams_in_whole_characters_up_to_its_end(monkeypatch, overrides, written, expected):
    config = compose(*overrides)
    monkeypatch.setattr(continuation, "generate", lambda *_: (token for token in written))
    stream = continuation.Continuation(make_tokenizer(config.data), config, context=99).stream(None)
    assert list(filter(None, stream)) == expected


@pytest.mark.parametrize("prompt, reply", [("a b:\n", "😀 a"), ("a 日本", "語"), ("a 日本語", "です\n😀"), ("a", " b")])
def test_with_byte_tokens_and_marked_spaces_too(workspace, monkeypatch, prompt, reply):
    sentencepiece().save_pretrained("pieces")
    config = compose("data.tokenizer=pieces", f"generate.prompt={prompt}")
    writer = continuation.Continuation(tokenizer := make_tokenizer(config.data), config, context=99)
    written = tokenizer.encode([prompt + reply])[0][len(tokenizer.encode([prompt])[0]) :].tolist()
    monkeypatch.setattr(continuation, "generate", lambda *_: (token for token in written))
    assert "".join(writer.stream(None)) == reply


def test_a_turn_ends_at_the_templates_token_too(saved_model):
    config = compose(f"data.tokenizer={saved_model('llama2')}")
    assert continuation.Continuation(make_tokenizer(config.data), config, context=99).ends == [0, 2]


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["generate.prompt=" + "x y" * 200], r"has \d+ tokens, and the model's context is 256"),
        (["generate.chat=true", "data.chat_template=none"], "no chat template"),
        (["generate.top_p=1.5"], "at most 1"),
        (["generate.prompt=\udcff"], "not UTF-8"),
    ],
)
def test_mistakes(saved_model, overrides, message):
    with pytest.raises(SystemExit, match=message):
        in_process(command.run, f"model.pretrained={saved_model('llama2')}", *overrides)
