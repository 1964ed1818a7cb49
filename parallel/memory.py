"""A rough estimate of a rank's memory: enough to choose defaults that fit."""

from ..model.spec import ModelSpec
from .layout import Layout, split_layers

# For one chunk of the loss. A GPU needs long chunks to fill its cores; a CPU gains from ones that stay in its cache.
LOGITS_BYTES = {"cuda": 2**31, "cpu": 2**23}


def estimate_memory(spec: ModelSpec, layout: Layout, seq_len: int, batch_size: int, itemsize: int) -> float:
    """Peak bytes on the fullest rank. `itemsize` is that of the compute dtype."""
    split = split_layers(spec, seq_len, layout)
    tokens = layout.micro_batch_size * seq_len / (layout.tp * layout.cp)
    microbatches = layout.microbatches_per_round(layout.microbatches(batch_size))
    saved = _saved_per_token(spec, layout.tp, layout.recompute) * tokens * itemsize
    # The block at work holds everything, and gradients of the same size.
    working = 2 * _saved_per_token(spec, layout.tp, "none") * tokens * itemsize
    logits = min(tokens * spec.vocab_size * itemsize, LOGITS_BYTES["cuda"])

    def on_rank(pp_rank: int) -> float:
        stages = layout.stages_of(pp_rank)
        blocks = sum(len(split[stage]) for stage in stages)
        tables = (0 in stages) + (layout.stages - 1 in stages)
        tables = min(tables, 1) if spec.tie_embeddings else tables
        weights = (blocks * spec.block_weights + tables * spec.head_weights) / layout.tp
        largest = max(spec.block_weights, spec.head_weights if tables else 0) / layout.tp

        masters_and_moments = 12 * weights / layout.dp_shard
        gradients = 4 * weights / (layout.dp_shard if layout.zero >= 2 else 1)
        gathered = itemsize * (2 * largest if layout.zero == 3 else weights)
        scratch = max(12 * largest, logits)  # for reducing one gradient, or for the loss
        links = sum((stage > 0) + (stage < layout.stages - 1) for stage in stages)
        received = links * microbatches * tokens * spec.dim * itemsize
        in_flight = {
            "gpipe": microbatches,
            "1f1b": layout.pp - pp_rank,
            "interleaved": 2 * layout.pp,
            "zero_bubble": layout.pp,
        }[layout.schedule]
        activations = saved * blocks * (min(in_flight, microbatches) if layout.pp > 1 else 1)
        return masters_and_moments + gradients + gathered + scratch + received + activations + working

    return max(map(on_rank, range(layout.pp)))


def _saved_per_token(spec: ModelSpec, tp: int, recompute: str) -> int:
    """Values that one block keeps for its backward pass."""
    if recompute == "full":
        return spec.dim
    products = sum(spec.qkv_widths.values()) + spec.heads * spec.head_dim + sum(spec.up_widths.values()) + 2 * spec.dim
    normed = 2 * spec.dim * tp  # gathered, so every tensor-parallel rank has them all
    return products if recompute == "selective" else products + normed + spec.ffn_dim
