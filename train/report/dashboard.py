"""One wandb run per job. All of it happens on a thread of its own, so a slow or dead server cannot hold up training."""

import html
import queue
import threading
import uuid
from collections.abc import Callable
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from ...conf.schema import Config
from ..disk import replace_file
from .metrics import MetricsFile, Record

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
    def __init__(self, config: Config, run_dir: Path, file: MetricsFile, done: int, say: Callable[[str], None]) -> None:
        self.config = config
        self.run_dir = run_dir
        self.say = say
        self.file, self.done = file, done
        # The last step that an offline log is known to hold. A killed job's may lack its end.
        self.logged_file, id_file = run_dir / "wandb_step", run_dir / "wandb_id"
        if not (done and id_file.exists()):
            self.logged_file.unlink(missing_ok=True)
            replace_file(id_file, uuid.uuid4().hex[:12].encode())
        self.id = id_file.read_text()
        self.pending: queue.SimpleQueue[Record | None] = queue.SimpleQueue()
        self.failed = False
        self.thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        self.thread.start()

    def log(self, record: Record) -> None:
        if self.thread.is_alive():
            self.pending.put(record)

    def close(self, failed: bool) -> None:
        self.failed = failed
        self.pending.put(None)
        self.thread.join(3 * PATIENCE_SECONDS)

    def _serve(self) -> None:
        try:
            run = self._start()
            # wandb drops rows below its own step count, as after a resume. Our own axis has no such rule.
            run.define_metric("*", step_metric="step")
            step = int(self.logged_file.read_text()) if self.logged_file.exists() else 0
            step = step if run.offline else run.summary.get("step", 0)
            for record in chain(self.file.between(step, self.done), iter(self.pending.get, None)):
                step = record["step"]
                run.log(_panels(record))
            run.finish(exit_code=int(self.failed))
            replace_file(self.logged_file, str(step).encode())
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


def _panels(record: Record) -> dict[str, Any]:
    import wandb

    values = {panel: record[key] for key, panel in PANELS.items() if record.get(key) is not None}
    values |= {f"memory/stage_{index}_bytes": peak for index, peak in enumerate(record["stage_memory_bytes"])}
    if "sample" in record:
        values["sample"] = wandb.Html(f"<pre>{html.escape(record['sample'])}</pre>", data_is_not_path=True)
    return {"step": record["step"], **values}
