"""How ranks agree on things other than tensors, mistakes included."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from ..model.errors import UserError


class Team:
    """All ranks, on a gloo group of their own. It works in a process without ranks too."""

    def __init__(self, timeout: timedelta | None = None) -> None:
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.group: Any = dist.new_group(backend="gloo", timeout=timeout) if self.size > 1 else None

    def each[T](self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If any raises a UserError, all raise the first."""
        if self.size == 1:
            return [work()]
        try:
            own = work()
        except UserError as error:
            own = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, own, self.group)
        for outcome in outcomes:
            if isinstance(outcome, UserError):
                raise outcome
        return outcomes

    def from_leader[T](self, work: Callable[[], T]) -> T:
        results: list[Any] = self.each(lambda: work() if self.rank == 0 else None)
        return results[0]

    def one_per_machine_first[T](self, work: Callable[[], T]) -> T:
        """This rank's own result, for work that fills a cache: the others then find it done."""
        first = os.environ.get("LOCAL_RANK", "0") == "0"
        [result] = self._own(work, first) + self._own(work, not first)
        return result

    def all_at_once[T](self, work: Callable[[], T]) -> T:
        """This rank's own result."""
        return self._own(work, True)[0]

    def _own[T](self, work: Callable[[], T], takes_part: bool) -> list[T]:
        results: list[T] = []
        self.each(lambda: results.append(work()) if takes_part else None)
        return results

    def meet(self) -> None:
        self.each(lambda: None)
