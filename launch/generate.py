"""`shardline generate`: prints a continuation as it is written, in one process."""

import sys

import torch

from ..conf.schema import Config
from ..model.cpu_decoding import speed_up
from ..model.generate import Decoder
from ..model.parameters import placed_weights
from ..model.transformer import Transformer
from ..parallel.precision import COMPUTE_DTYPES
from ..train import hardware
from ..train.continuation import Continuation, printable
from ..train.origin import context_of, origin_of_inference, tokenizer_for
from ..train.team import Team


def run(given: Config) -> None:
    continuation, decoder = load(given)
    for text in continuation.stream(decoder):
        print(printable(text), end="", flush=True)
    print(flush=True)
    if continuation.has_forgotten:
        context = continuation.context
        print(
            f"note: the text outgrew the context of {context:,} tokens, and its start was forgotten.", file=sys.stderr
        )


def load(given: Config) -> tuple[Continuation, Decoder]:
    config, origin = origin_of_inference(given)
    continuation = Continuation(tokenizer_for(config, origin), config, context_of(config, origin))
    device = torch.device(hardware.device_type(config.train.device))
    machine = hardware.inspect(device, local_ranks=1)
    dtype = COMPUTE_DTYPES[hardware.inference_precision(config.train.precision, machine)]
    needed = config.model.parameter_count * dtype.itemsize
    hardware.require_memory(needed, machine, "`generate` uses one device: export the model, and serve that.")
    with torch.device("meta"):
        model = Transformer(config.model).to(dtype)
    model.to_empty(device=device).tie_head()
    origin.checked_weights(Team()).load(placed_weights(model))
    if (device.type, dtype) == ("cpu", torch.float32):
        speed_up(model, config.generate.max_new_tokens)
    return continuation, Decoder.of(model)
