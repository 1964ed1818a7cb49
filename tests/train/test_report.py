import json
import re
import shutil
import socket
import time
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import wandb
from wandb.proto.wandb_internal_pb2 import Record

from shardline.train import trainer
from shardline.train.report import dashboard, display
from shardline.train.report.metrics import MetricsFile

from ..commands import SMALL, column, metrics, shardline, train_here


def wandb_records(file):
    """The file is a LevelDB log: after a 7-byte header, 32 KiB blocks of fragments that join into records."""
    data, offset, pending = file.read_bytes(), 7, b""
    while offset + 7 <= len(data):
        if -offset % 2**15 in range(1, 7):
            offset += -offset % 2**15
        length, kind = int.from_bytes(data[offset + 4 : offset + 6], "little"), data[offset + 6]
        pending += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pending)
            pending = b""


def wandb_runs(run_dir):
    """For each start: its run record, and its rows."""
    for file in sorted(Path(run_dir).glob("wandb/offline-run-*/*.wandb")):
        records = list(wandb_records(file))
        rows = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            for record in records
            if record.HasField("history")
        ]
        yield next(record.run for record in records if record.HasField("run")), rows


def test_a_job_is_one_wandb_run_across_ranks_and_restarts(workspace):
    settings = ["data.path=text.txt", "run.dir=run", "wandb.project=trial"]
    shardline("train", *SMALL, *settings, "parallel.pp=2", "train.stop_at=4")
    train_here(*settings)
    (first, early), (second, late) = wandb_runs("run")
    assert (first.run_id, first.project) == (second.run_id, "trial")
    assert json.loads({item.key: item.value_json for item in first.config.update}["parallel"])["pp"] == 2
    assert [(row["step"], row["loss/train"]) for row in early + late] == list(enumerate(column("run", "loss"), 1))
    panels = {"optimizer/lr", "optimizer/grad_norm", "speed/mfu", "memory/stage_0_bytes", "memory/stage_1_bytes"}
    assert panels < early[0].keys()
    assert late[-1]["loss/validation"] == metrics("run")[-1]["val_loss"]


def test_a_dashboard_that_never_answers_does_not_stop_training(workspace, monkeypatch, capsys):
    monkeypatch.setattr(dashboard, "PATIENCE_SECONDS", 5)
    wandb.teardown()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        train_here("run.dir=run", "wandb.project=trial")
        wandb.teardown()
    assert column("run", "step") == [1, 2, 3, 4, 5, 6]
    assert "wandb cannot be reached" in capsys.readouterr().out
    [(_, rows)] = wandb_runs("run")
    assert len(rows) == 6


def test_what_a_run_leaves(workspace, capsys):
    train_here("run.dir=run", "eval.every=4", "run.profile_step=2")
    keys = {"step", "loss", "grad_norm", "lr", "tokens", "tokens_per_s", "mfu", "peak_memory_bytes"}
    assert all(record[key] > 0 for record in metrics("run") for key in keys)
    assert [record["step"] for record in metrics("run") if "val_loss" in record] == [4, 6]
    assert column("run", "tokens")[0] == 8 * 32
    assert (workspace / "run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((workspace / "run/traces/step-2-rank-0.json").read_text())["traceEvents"]
    assert not (workspace / "run/wandb").exists()
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("step 6/6", "loss", "tokens/s", "MFU", "GiB", "left"))
    assert "\x1b" not in printed


def test_the_speed_and_the_time_left_count_the_places_that_were_trained(workspace, capsys, monkeypatch):
    monkeypatch.setattr(display, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(trainer, "time", Mock(perf_counter=count(step=5).__next__, monotonic=time.monotonic))
    Path("lines.txt").write_text(("a" * 31 + "\n") * 42)
    pairs = (f"data.{key}=lines.txt" for key in ("path", "target_path", "val_path", "val_target_path"))
    train_here(*pairs, "model.encoder_layers=1", "train.steps=null", "train.epochs=1", "run.dir=run")
    assert column("run", "tokens_per_s") == [8 * 64 / 10] * 5 + [2 * 64 / 10]
    assert re.search(r"step 3/6 .* 0:00:30 left", capsys.readouterr().out)


def test_steps_that_a_killed_job_may_not_have_logged_are_logged_again(workspace):
    settings = ["run.dir=run", "wandb.project=trial", "eval.sample=true", "generate.max_new_tokens=3"]
    train_here(*settings, "train.stop_at=2")
    known = (workspace / "run/wandb_step").read_text()
    train_here(*settings, "train.stop_at=4")
    shutil.rmtree("run/wandb")
    (workspace / "run/wandb_step").write_text(known)
    train_here(*settings)
    [(_, rows)] = wandb_runs("run")
    assert [row["step"] for row in rows] == [3, 4, 5, 6]
    assert any(key.startswith("sample") for key in rows[-1])


def test_whatever_follows_the_last_saved_step_is_dropped(tmp_path):
    lines = [json.dumps({"step": step}).encode() + b"\n" for step in range(1, 6)]
    for done in range(5):
        (tmp_path / "metrics").write_bytes(b"".join(lines) + b'\0\0\n{"step": 6, "lo')
        MetricsFile(tmp_path / "metrics", done).close()
        assert (tmp_path / "metrics").read_bytes() == b"".join(lines[:done])
