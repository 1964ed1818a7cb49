"""Small random models of each family, made and run by transformers."""

from pydoc_data.topics import topics

import torch

SHAPE = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 96,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama2": ("llama", SHAPE | {"num_key_value_heads": 4}),
    "llama3": (
        "llama",
        SHAPE
        | {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}
        | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5000.0, **LLAMA3_ROPE}},
    ),
    "llama-linear-biased": (
        "llama",
        SHAPE
        | {"attention_bias": True, "mlp_bias": True}
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}},
    ),
    "mistral": ("mistral", SHAPE | {"sliding_window": 37}),
    "mistral-no-window": ("mistral", SHAPE | {"sliding_window": None}),
    "qwen2": ("qwen2", SHAPE | {"tie_word_embeddings": True}),
    "qwen2-window": ("qwen2", SHAPE | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 0}),
    "qwen3": ("qwen3", SHAPE | {"head_dim": 32}),
    "gpt2": ("gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256}),
}
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def small_bpe(**special):
    """Of 400 tokens. 0 is the EOS, and 2 ends a turn."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([topics["specialnames"]], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>", **special)


def sentencepiece():
    """In the manner of Llama 2: it marks the start of a text, and spells in bytes what it has no token for."""
    from transformers import LlamaTokenizer

    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b"]
    return LlamaTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])


@torch.no_grad()
def save_random_model(name, folder):
    """In bf16 and in several files, as large models come. It has more embeddings than its tokenizer has tokens."""
    from transformers import AutoConfig, AutoModelForCausalLM

    family, settings = CONFIGS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=403, bos_token_id=0, eos_token_id=0, **settings)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="1GB" if name == "llama2" else "60KB")
    small_bpe(chat_template=CHATML).save_pretrained(folder)
    return folder


def theirs(folder):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval().requires_grad_(False)


def their_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)
