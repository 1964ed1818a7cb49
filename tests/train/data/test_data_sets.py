"""Data sets with configs and splits, in a folder or on a hub. What validates never trains."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import datasets
import pytest

from shardline.conf.schema import MixedSource
from shardline.model.errors import UserError
from shardline.train.data.corpus import Corpus

from .helpers import data_of, jsonl, texts_in, write

CARD = "---\nconfigs:\n" + "".join(
    f"- config_name: {name}\n  data_files:\n"
    + "".join(f"  - split: {split}\n    path: {name}-{split}.csv\n" for split in ("train", "validation"))
    for name in ("en", "de")
)
REPOSITORY = {"README.md": f"{CARD}---\n".encode()} | {
    f"{name}-{split}.csv": f"text\n{name} {split}\n007\nNA".encode()
    for name in ("en", "de")
    for split in ("train", "validation")
}
SPLITS = {f"{split}.jsonl": jsonl({"text": split}) for split in ("train", "validation", "test")}


@pytest.fixture(autouse=True)
def own_cache(workspace, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", workspace / ".datasets")


def both(data):
    return [texts_in(rows.sources[0].corpus) for rows in (data.training, data.validation)]


def test_a_folder_has_configs_and_splits():
    assert both(data_of(REPOSITORY, config="de")) == [["de train", "007", "NA"], ["de validation", "007", "NA"]]
    with pytest.raises(UserError, match=r"fr.*\['en', 'de'\]"):
        data_of(config="fr")
    with pytest.raises(UserError, match=r"no split test\. Choose from: train, validation"):
        data_of(config="en", val_split="test")


@pytest.mark.parametrize(
    "settings, training",
    [
        ({"val_path": None, "val_split": "validation"}, ["train"]),
        ({"split": "train"}, ["train"]),
        ({"val_path": "data/validation.jsonl"}, ["test", "train"]),
    ],
)
def test_what_validates_is_left_out_of_training(settings, training):
    assert both(data_of(SPLITS, **settings)) == [training, ["validation"]]


@pytest.mark.parametrize(
    "paths, val_path, message",
    [
        (["data/train.jsonl"], "data", "is in the validation data too"),
        (["data/train.jsonl", "data/test.jsonl"], "data/test.jsonl", r"All of data\.mix\[1\]"),
        (["data", "data/test.jsonl"], None, r"share .*test\.jsonl"),
    ],
)
def test_or_else_the_run_is_refused(paths, val_path, message):
    with pytest.raises(UserError, match=message):
        data_of(SPLITS, path=None, mix=list(map(MixedSource, paths)), val_path=val_path)


def test_folders_that_datasets_saved_and_then_used():
    splits = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"more": 1})
    assert list(Path("saved/train").glob("cache-*"))
    assert both(data_of(path="saved/train", val_path="saved/test")) == [["train"], ["test"]]
    assert both(data_of(path="saved", val_path=None, val_split="test")) == [["train"], ["test"]]


def test_stray_files_beside_tables_are_not_trained_on():
    assert both(data_of({"a.jsonl": jsonl({"text": "a"}), "README.md": b"b", "LICENSE-DATA": b"c"}))[0] == ["a"]
    write({"a.jsonl.bak": b"{}"})
    with pytest.raises(UserError, match=r"holds tables, and also data/a\.jsonl\.bak"):
        data_of()


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's API as `datasets` needs for owner/name."""

    def do_GET(self):
        files, path = self.server.files, urlsplit(self.path).path
        commit, name = hashlib.sha1(repr(files).encode()).hexdigest(), path.rpartition("/")[2]
        entries = [{"type": "file", "path": key, "size": len(body), "oid": key} for key, body in files.items()]
        body = None
        if "/resolve/" in path:
            body = files.get(name)
        elif "/tree/" in path or "/paths-info/" in path:
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            body = json.dumps([entry for entry in entries if not asked or entry["path"] in asked]).encode()
        elif path.startswith("/api/datasets/owner/name"):
            body = json.dumps({"id": "owner/name", "sha": commit, "siblings": [{"rfilename": key} for key in files]})
            body = body.encode()
        self.send_response(404 if body is None else 200)
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body or b"").hexdigest()}
        headers |= {"Content-Length": len(body or b"")} | ({"X-Error-Code": "EntryNotFound"} if body is None else {})
        for key, value in headers.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def test_a_hub_id_follows_its_commits_and_works_offline_afterwards(workspace):
    def prepared(name="owner/name", offline="0"):
        settings = [f"data.path={name}", "data.config=en", "data.val_split=validation"]
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": f"{workspace}/.hub"}
        environment = os.environ | hub | {"HF_HUB_OFFLINE": offline}
        command = [sys.executable, "-m", "shardline.launch", "prepare", *settings]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        folders = [line.split()[-1] for line in result.stdout.splitlines() if line.startswith("  in ")]
        return [texts_in(Corpus(Path(folder))) for folder in folders] or result.stderr

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = dict(REPOSITORY)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert prepared() == [["en train", "007", "NA"], ["en validation", "007", "NA"]]
            server.files["en-train.csv"] = b"text\nnew"
            assert prepared()[0] == prepared(offline="1")[0] == ["new"]
            assert "matches no file, and the hub gives no such set" in prepared("owner/other")
        finally:
            server.shutdown()
