"""One wandb run per job. All of it happens on a thread of its own, so a slow or dead server cannot hold up training."""

import queue
import threading
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...conf.schema import Config
from .metrics import Metrics

PATIENCE_SECONDS = 30  # for the server, once at the start and once at the end
PANELS = {
    "loss": "loss/train",
    "val_loss": "loss/validation",
    "lr": "optimizer/lr",
    "grad_norm": "optimizer/grad_norm",
    "tokens": "speed/tokens",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
    "peak_memory_bytes": "memory/peak_bytes",
}


class Dashboard:
    def __init__(self, config: Config, run_dir: Path, resuming: bool, say: Callable[[str], None]) -> None:
        self.config = config
        self.run_dir = run_dir
        self.say = say
        id_file = run_dir / "wandb_id"
        if not (resuming and id_file.exists()):
            id_file.write_text(uuid.uuid4().hex[:12])
        self.id = id_file.read_text()
        self.pending: queue.SimpleQueue[Metrics | None] = queue.SimpleQueue()
        self.failed = False
        self.thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        self.thread.start()

    def log(self, metrics: Metrics) -> None:
        if self.thread.is_alive():
            self.pending.put(metrics)

    def close(self, failed: bool) -> None:
        self.failed = failed
        self.pending.put(None)
        self.thread.join(3 * PATIENCE_SECONDS)

    def _serve(self) -> None:
        try:
            run = self._start()
            # wandb drops rows below its own step count, as after a resume. Our own axis has no such rule.
            run.define_metric("*", step_metric="step")
            for metrics in iter(self.pending.get, None):
                values = {panel: value for key, panel in PANELS.items() if (value := getattr(metrics, key)) is not None}
                stages = {f"memory/stage_{index}_bytes": peak for index, peak in enumerate(metrics.stage_memory_bytes)}
                run.log({"step": metrics.step, **values, **stages})
            run.finish(exit_code=int(self.failed))
        except Exception as error:
            self.say(f"wandb failed ({error}). Training goes on, and metrics.jsonl has every step.")

    def _start(self) -> Any:
        import wandb

        def init(**options: Any) -> Any:
            return wandb.init(
                project=self.config.wandb.project,
                entity=self.config.wandb.entity,
                name=self.config.wandb.name or self.run_dir.name,
                id=self.id,
                dir=self.run_dir,
                config=asdict(self.config),
                settings=wandb.Settings(
                    console="off", quiet=True, init_timeout=PATIENCE_SECONDS, finish_timeout=PATIENCE_SECONDS
                ),
                **options,
            )

        try:
            return init(resume="allow")
        except wandb.Error as error:
            self.say(f"wandb cannot be reached ({error}). Logging offline: upload later with `wandb sync`.")
            wandb.teardown()
            return init(mode="offline")
