"""What is trained, on which layouts, and the settings that each peer may choose from."""

from dataclasses import dataclass, field, replace

from shardline.model.spec import ModelSpec
from shardline.parallel.workload import Workload


@dataclass(frozen=True)
class Layout:
    dp: int = 1
    tp: int = 1
    pp: int = 1

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp


LAYOUTS = {"single": Layout(), "dp2": Layout(dp=2), "tp2": Layout(tp=2), "pp2": Layout(pp=2)}


@dataclass(frozen=True)
class Settings:
    """One way to run a peer."""

    micro_batch: int
    loss_chunks: int = 1  # for the peers that can compute the head and loss in pieces
    compile: bool = True
    whole_blocks: bool = False  # torchtitan 0.5 by itself compiles only the loss, the activation and RoPE
    schedule: str = "1F1B"  # this and the next two are torchtitan's too
    replicas: bool = False  # in place of shards
    sequence_parallel: bool = True

    def __str__(self) -> str:
        notes = {
            f"micro-batch {self.micro_batch}": True,
            f"{self.loss_chunks} loss chunks": self.loss_chunks > 1,
            self.schedule: self.schedule != "1F1B",
            "whole blocks compiled": self.whole_blocks,
            "replicas": self.replicas,
            "no sequence parallelism": not self.sequence_parallel,
            "eager": not self.compile,
        }
        return ", ".join(note for note, holds in notes.items() if holds)


# layout -> peer -> settings to try; the fastest is reported
Candidates = dict[str, dict[str, list[Settings]]]


@dataclass(frozen=True, kw_only=True)
class Shape:
    preset: str = "tiny"  # shardline's `model=`; all but gpt2 are Llamas
    dim: int
    layers: int
    heads: int
    kv_heads: int
    ffn_dim: int
    vocab_size: int
    tied: bool = False
    seq_len: int
    rows: int  # per step, over all ranks
    candidates: Candidates = field(default_factory=dict)

    @property
    def is_llama(self) -> bool:
        return self.preset != "gpt2"

    @property
    def tokens_per_step(self) -> int:
        return self.rows * self.seq_len

    @property
    def work(self) -> Workload:
        """For counting FLOPs."""
        sizes = {name: getattr(self, name) for name in ("dim", "layers", "heads", "kv_heads", "ffn_dim", "vocab_size")}
        return Workload(ModelSpec(**sizes, activation="swiglu" if self.is_llama else "gelu"), self.seq_len, self.rows)


def _cpu_candidates(rows: int) -> Candidates:
    """A rank's whole share in one pass spares communication; one row at a time stays in cache."""
    share, quarter = rows // 2, max(1, rows // 4)
    data_parallel = [Settings(size) for size in sorted({share, 1})]

    def titan(large: int, small: int, **other_way: bool) -> list[Settings]:
        chunked = Settings(large, loss_chunks=8)  # as in its own recipes
        by_blocks = chunked, Settings(large), Settings(small), replace(chunked, **other_way)
        return [chunked, *(replace(each, whole_blocks=True) for each in by_blocks)]

    pipelined = [Settings(size, whole_blocks=True) for size in sorted({1, quarter})]
    pipelined += [Settings(1, loss_chunks=2, whole_blocks=True)]
    # Zero-bubble cannot split the backward pass of a block that is compiled whole, and would run it twice.
    pipelined += [Settings(size, schedule="InterleavedZeroBubble") for size in sorted({1, quarter})]
    return {
        "dp2": {
            "transformers": data_parallel,
            "deepspeed": data_parallel,
            "torchtitan": titan(share, 1, replicas=True),
        },
        "tp2": {"torchtitan": titan(rows, quarter, sequence_parallel=False)},
        "pp2": {"torchtitan": pipelined},
    }


SHAPES = {
    "reference": Shape(
        dim=512, layers=8, heads=8, kv_heads=2, ffn_dim=1408, vocab_size=49152, seq_len=512, rows=8,
        candidates=_cpu_candidates(rows=8),
    ),
    "deep": Shape(
        dim=256, layers=24, heads=4, kv_heads=2, ffn_dim=704, vocab_size=2048, seq_len=256, rows=8,
        candidates=_cpu_candidates(rows=8),
    ),
    "long": Shape(
        dim=256, layers=4, heads=4, kv_heads=2, ffn_dim=704, vocab_size=4096, seq_len=2048, rows=4,
        candidates=_cpu_candidates(rows=4),
    ),
    "llama3_1b": Shape(
        preset="llama3_1b", dim=2048, layers=16, heads=32, kv_heads=8, ffn_dim=8192, vocab_size=128256, tied=True,
        seq_len=4096, rows=16,
        # Without recomputation, 8 rows would take about all of an H100's memory.
        candidates={
            "single": {
                "transformers": [Settings(4)],
                # Eager goes last: Liger's model patch cannot be undone within a process.
                "liger": [Settings(4, loss_chunks=2), Settings(4, loss_chunks=2, compile=False)],
                "deepspeed": [Settings(4)],
                "torchtitan": [Settings(4)],
            }
        },
    ),
    "gpt2": Shape(
        preset="gpt2", dim=768, layers=12, heads=12, kv_heads=12, ffn_dim=3072, vocab_size=50257, tied=True,
        seq_len=1024, rows=128,
        candidates={
            "single": {
                "transformers": [Settings(32)],
                "liger": [Settings(64, loss_chunks=4)],
                "deepspeed": [Settings(32), Settings(64)],
            }
        },
    ),
    # Only for checking that every trainer starts.
    "smoke": Shape(
        dim=64, layers=2, heads=4, kv_heads=2, ffn_dim=192, vocab_size=512, seq_len=64, rows=4,
        candidates=_cpu_candidates(rows=4),
    ),
}  # fmt: skip
