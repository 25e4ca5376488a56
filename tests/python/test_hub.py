"""Commands that are given a model's name, against a stand-in for the Hugging Face Hub."""

import hashlib
import http.server
import json
import os
import threading

import pytest
import torch
from helpers import run_command
from safetensors.torch import load_file, save

pytest.importorskip("huggingface_hub")

NAME, COMMIT = "someone/tiny-moe", "1" * 40
UP = "model.layers.0.mlp.experts.0.up_proj.weight"
SIZES = {"hidden_size": 8, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
FILES = {
    "config.json": json.dumps({"model_type": "qwen3_moe"} | SIZES).encode(),
    "hf_quant_config.json": b'{"quantization": {"quant_algo": "NVFP4"}}',
    "model.safetensors": save({UP: torch.ones(16, 8)}),
    "pytorch_model.bin": b"the same weights again",
}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        file = path.rpartition("/")[2]
        if NAME not in path:
            status, body = 404, b"{}"
        elif "/resolve/" in path:
            status, body = 200, FILES[file]
            self.server.fetched.add(file)
        elif "/tree/" in path:
            entries = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in FILES.items()
            ]
            status, body = 200, json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in FILES]
            status, body = (
                200,
                json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode(),
            )
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        for name in [*os.environ]:
            if name.startswith("HF_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def test_a_plan_fetches_only_the_configs(hub):
    done = run_command("tune", "--model", NAME, "--dry-run", "--set", "T=1")
    assert done.returncode == 0, done.stderr
    assert "2 of 4 experts" in done.stdout
    assert "nvfp4" in done.stdout
    assert hub.fetched == {"config.json", "hf_quant_config.json"}


def test_pad_fetches_one_copy_of_the_weights(hub, tmp_path):
    done = run_command("pad", NAME, "--tp", 3, "-o", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    assert load_file(tmp_path / "out" / "model.safetensors")[UP].shape == (24, 8)
    assert hub.fetched == FILES.keys() - {"pytorch_model.bin"}
    assert "pytorch_model.bin is left out" in done.stdout


def test_a_name_that_is_nowhere_is_called_so(hub):
    done = run_command("bundle", "--model", "someone/else", "-o", os.devnull)
    assert (done.returncode, "neither a folder here nor a model" in done.stderr) == (2, True)
