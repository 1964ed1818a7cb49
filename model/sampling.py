"""How tokens are drawn. Apart from generate.py, because the settings must load without torch."""

from dataclasses import dataclass

from .errors import require_range


@dataclass
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("generate", self, "max_new_tokens temperature top_k", 0)
        require_range("generate", self, "top_p", 0, most=1)
        require_range("generate", self, "seed", 0, below=2**63)
