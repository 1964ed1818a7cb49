"""The hardware that a layout is planned for."""

from dataclasses import dataclass, field

from ..model.errors import UserError, require_choice, require_range


@dataclass
class Device:
    """A GPU, or a share of a CPU's cores, and how such are connected. Bytes, seconds and dense FLOP/s."""

    name: str = "custom"
    type: str = "cuda"
    measure: bool = False  # it is this machine's, and what is left at 0 is measured
    memory: float = 0
    bf16_flops: float = 0
    fp32_flops: float = 0
    fp8_flops: float = 0
    memory_bandwidth: float = 0
    per_machine: int = 0
    link_bandwidth: float = 0  # in one direction, to the others in its machine
    network_bandwidth: float = 0  # likewise, to other machines
    matmul_efficiency: float = 0.73
    attention_efficiency: float = 0.35
    latency: float = 5e-6  # of one hop of a collective
    block_seconds: float = 7e-4  # that the host takes to issue a block's forward and backward pass

    def __post_init__(self) -> None:
        require_choice("cluster.gpu.type", self.type, ("cuda", "cpu"))
        sizes = "memory bf16_flops fp32_flops fp8_flops memory_bandwidth per_machine link_bandwidth network_bandwidth"
        require_range("cluster.gpu", self, f"{sizes} latency block_seconds", 0)
        if 0 < self.memory < 2**20:
            raise UserError(f"cluster.gpu.memory={self.memory:g} is in bytes. Write it as in 80e9.")
        require_range("cluster.gpu", self, "matmul_efficiency attention_efficiency", 0, most=1)

    def flops(self, precision: str) -> float:
        return self.fp32_flops if precision == "fp32" else self.bf16_flops

    def require_complete(self, precision: str) -> None:
        needed = "memory memory_bandwidth per_machine network_bandwidth" + " link_bandwidth" * (self.per_machine > 1)
        needed += f" matmul_efficiency attention_efficiency {precision}_flops" + " bf16_flops" * (precision == "fp8")
        for key in needed.split():
            if not getattr(self, key):
                raise UserError(
                    f"A plan in train.precision={precision} needs cluster.gpu.{key}, which {self.name} lacks."
                )


@dataclass
class Cluster:
    gpu: Device = field(default_factory=Device)
    gpus: int | None = None  # None: one machine

    def __post_init__(self) -> None:
        require_range("cluster", self, "gpus", 1, most=2**20)
