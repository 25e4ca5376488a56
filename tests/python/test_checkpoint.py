"""pad_weights and `isobit pad`, on a small model in the shape of GLM."""

import fcntl
import json
import math
import os
import resource
import signal
import subprocess
import types

import pytest
import torch
from helpers import COMMAND, assert_same_bits, bytes_of, moe_inputs, run_command
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import isobit

ORIGINALS = {"num_attention_heads": 4, "linear_num_heads": 2, "moe_intermediate_size": 256}
MODEL = ORIGINALS | {
    "num_key_value_heads": 4,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
    "linear_head_dim": 16,
    "n_shared_experts": 2,
}
PADDED = MODEL | {
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "linear_num_heads": 3,
    "moe_intermediate_size": 384,
    "tp_pad_orig": ORIGINALS,
}

BF16, F32, U8, E4M3 = torch.bfloat16, torch.float32, torch.uint8, torch.float8_e4m3fn
# Under model.layers: the dtype, the shape, and the padded shape if it is another.
TENSORS = {
    "0.self_attn.q_b_proj.weight": (BF16, (128, 8), (192, 8)),
    "0.self_attn.kv_b_proj.weight": (BF16, (224, 8), (336, 8)),
    "0.self_attn.o_proj.weight": (E4M3, (8, 128), (8, 192)),
    "0.self_attn.o_proj.weight_scale": (F32, (8, 1), None),
    "0.self_attn.kv_a_proj_with_mqa.weight": (BF16, (128, 8), None),
    "0.self_attn.rotary_emb.inv_freq": (F32, (4,), None),
    "0.self_attn.indexer.q_b_proj.weight": (BF16, (128, 8), None),
    "0.self_attn.indexer.k_proj.weight": (BF16, (32, 8), None),
    "0.mlp.gate_proj.weight": (BF16, (256, 8), None),
    "1.self_attn.o_proj.weight": (BF16, (8, 32), (8, 48)),
    **{f"1.self_attn.{each}_proj.weight": (BF16, (32, 8), (48, 8)) for each in "qkv"},
    **{f"1.self_attn.{each}_conv1d.weight": (BF16, (32, 1, 4), (48, 1, 4)) for each in "qkv"},
    "1.self_attn.f_a_proj.weight": (BF16, (16, 8), None),
    "1.self_attn.f_b_proj.weight": (BF16, (32, 16), (48, 16)),
    "1.self_attn.dt_bias": (F32, (32,), (48,)),
    "1.self_attn.b_proj.weight": (BF16, (2, 8), (3, 8)),
    "1.self_attn.A_log": (F32, (2,), (3,)),
    "1.mlp.gate.weight": (BF16, (256, 8), None),
    "1.mlp.experts.0.gate_proj.weight": (E4M3, (256, 8), (384, 8)),
    "1.mlp.experts.0.gate_proj.weight_scale_inv": (F32, (2, 1), (3, 1)),
    "1.mlp.experts.0.down_proj.weight": (E4M3, (8, 256), (8, 384)),
    "1.mlp.experts.0.down_proj.weight_scale_inv": (F32, (1, 2), (1, 3)),
    "1.mlp.experts.1.up_proj.weight": (E4M3, (256, 8), (384, 8)),
    "1.mlp.experts.1.up_proj.weight_scale": (F32, (256, 1), (384, 1)),
    "1.mlp.experts.1.down_proj.weight": (E4M3, (8, 256), (8, 384)),
    "1.mlp.experts.1.down_proj.weight_scale": (F32, (8, 1), None),
    "1.mlp.experts.2.down_proj.weight_scale": (F32, (), None),
    "1.mlp.experts.10.up_proj.weight": (U8, (256, 16), (384, 16)),
    "1.mlp.experts.10.up_proj.weight_scale": (E4M3, (256, 2), (384, 2)),
    "1.mlp.experts.10.down_proj.weight": (U8, (32, 128), (32, 192)),
    "1.mlp.experts.10.down_proj.weight_scale": (E4M3, (32, 16), (32, 24)),
    "1.mlp.experts.10.down_proj.weight_scale_2": (F32, (), None),
    "1.mlp.shared_experts.up_proj.weight": (BF16, (512, 8), (768, 8)),
    "1.mlp.shared_experts.down_proj.weight": (U8, (8, 256), (8, 384)),
    "1.mlp.shared_experts.down_proj.weight_scale": (U8, (8, 32), (8, 48)),
}
SHARDS = ("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors")


@pytest.fixture
def weights():
    return {
        f"model.layers.{name}": (torch.rand(shape) * 9 + 1).to(dtype)
        for name, (dtype, shape, _) in TENSORS.items()
    }


def assert_padded(padded, weights):
    assert padded.keys() == weights.keys()
    for name, original in weights.items():
        shape = TENSORS[name.removeprefix("model.layers.")][2] or original.shape
        expected = torch.zeros((*shape, original.element_size()), dtype=torch.uint8)
        expected[tuple(map(slice, original.shape))] = bytes_of(original)
        assert padded[name].dtype == original.dtype
        assert torch.equal(bytes_of(padded[name]), expected), name


@pytest.mark.parametrize("config", [PADDED, types.SimpleNamespace(**PADDED)])
def test_pad_weights_pads_what_is_listed_and_passes_on_the_rest(weights, config):
    padded = dict(isobit.pad_weights(weights.items(), config))
    assert_padded(padded, weights)
    for name, each in padded.items():
        assert (each is weights[name]) == (each.shape == weights[name].shape)
    assert all(each is padded[name] for name, each in isobit.pad_weights(padded.items(), config))


def test_without_the_originals_every_tensor_comes_back_itself(weights):
    assert all(each is weights[name] for name, each in isobit.pad_weights(weights.items(), MODEL))


def test_pad_weights_is_lazy(weights):
    pairs = iter(weights.items())
    next(isobit.pad_weights(pairs, PADDED))
    assert len(list(pairs)) == len(weights) - 1


@pytest.mark.parametrize(
    ("name", "shape", "changes", "message"),
    [
        ("self_attn.q_b_proj.weight", (100, 8), {}, r"is \[100, 8\]"),
        ("self_attn.o_proj.weight", (8, 100), {}, "axis 1 128 or 32"),
        ("self_attn.o_proj.weight", (128,), {}, "axis 1"),
        (
            "self_attn.o_proj.weight",
            (8, 128),
            {"linear_head_dim": 64, "linear_num_heads": 4},
            "both",
        ),
        ("self_attn.kv_b_proj.weight", (224, 8), {"v_head_dim": None}, "v_head_dim"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, shape, changes, message):
    with pytest.raises(ValueError, match=f"model.layers.3.{name}.*{message}"):
        list(isobit.pad_weights([(f"model.layers.3.{name}", torch.ones(shape))], PADDED | changes))


@pytest.mark.parametrize(("rows", "padded_rows"), [(128, 192), (32, 48)])
def test_with_no_low_rank_query_q_proj_may_be_of_either_kind(rows, padded_rows):
    pairs = [("model.layers.0.self_attn.q_proj.weight", torch.ones(rows, 8))]
    ((_, padded),) = isobit.pad_weights(pairs, PADDED | {"q_lora_rank": None})
    assert padded.shape == (padded_rows, 8)


def test_a_mapping_is_not_taken_for_pairs():
    with pytest.raises(ValueError, match=r"named_tensors.*\.items\(\)"):
        list(isobit.pad_weights({"wq": torch.ones(1)}, PADDED))


def test_a_padded_expert_gives_the_same_bits():
    x, w1, w2, *routing = moe_inputs(inner=40)
    config = {"moe_intermediate_size": 72, "tp_pad_orig": {"moe_intermediate_size": 40}}

    def padded(projection, experts):
        name = f"model.layers.0.mlp.experts.0.{projection}_proj.weight"
        pairs = isobit.pad_weights([(name, expert) for expert in experts], config)
        return torch.stack([expert for _, expert in pairs])

    wide_w1 = torch.cat([padded("gate", w1[:, :40]), padded("up", w1[:, 40:])], dim=1)
    assert wide_w1.shape == (4, 144, 64)
    assert_same_bits(
        isobit.ops.fused_experts(x, wide_w1, padded("down", w2), *routing),
        isobit.ops.fused_experts(x, w1, w2, *routing),
    )


def save(folder, weights, config=MODEL):
    folder.mkdir(exist_ok=True)
    files = {name: SHARDS[number % 2] for number, name in enumerate(weights)}
    for shard in SHARDS:
        held = {name: each for name, each in weights.items() if files[name] == shard}
        save_file(held, folder / shard, metadata={"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    return folder


@pytest.fixture
def model(tmp_path, weights):
    return save(tmp_path / "model", weights)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def pad(model, out, **options):
    return run_command("pad", model, "--tp", 3, "-o", out, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_writes_a_padded_checkpoint(model, weights, tmp_path, encoding):
    (model / "config.json").write_text(json.dumps(MODEL, indent=1), encoding, newline="\r\n")
    before, out = contents(model), tmp_path / "out"
    done = pad(model, out)
    assert done.returncode == 0, done.stderr
    assert contents(model) == before
    assert contents(out).keys() == before.keys()
    assert json.loads((out / "config.json").read_text()) == PADDED

    index = json.loads((out / "model.safetensors.index.json").read_text())
    padded = {name: load_file(out / file)[name] for name, file in index["weight_map"].items()}
    assert_padded(padded, weights)
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in padded.values())
    with safe_open(out / SHARDS[0], "pt") as file:
        assert file.metadata() == {"format": "pt"}


def test_a_commented_config_and_the_files_of_macos_read_as_the_clean_folder(model, tmp_path):
    text = json.dumps(MODEL | {"url": "a//b/*,}", "most": math.inf}, indent=1)
    (model / "config.json").write_bytes(b"// caf\xe9\n" + text[:-2].encode() + b", /* } */\n}")
    (model / "model.safetensors.index.json").unlink()
    (model / f"._{SHARDS[0]}").write_bytes(b"\0\5\x16\7" + bytes(100))
    done = pad(model, tmp_path / "out")
    assert done.returncode == 0, done.stderr
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    assert written == PADDED | {"url": "a//b/*,}", "most": math.inf}


def test_every_file_is_copied_or_named_as_left_out(model, tmp_path):
    copied = [
        "additional_chat_templates/tools.jinja",
        "original/deep/config.json",
        ".gitattributes",
    ]
    left_out = ["original/model.pth", "pytorch_model.bin", "consolidated.safetensors"]
    for name in (*copied, *left_out):
        (model / name).parent.mkdir(parents=True, exist_ok=True)
        (model / name).write_text(name)
    (model / "original" / "loop").symlink_to(model)
    (model / "dangling").symlink_to("nowhere")
    done = pad(model, tmp_path / "out")
    assert [(tmp_path / "out" / name).read_text() for name in copied] == copied
    for name in (*left_out, "original/loop", "dangling"):
        assert f"{name} is left out" in done.stdout
        assert not os.path.lexists(tmp_path / "out" / name)


@pytest.mark.parametrize(("kv_heads", "is_noted"), [(1, False), (2, True), (6, False)])
def test_the_command_says_what_it_leaves_indivisible(tmp_path, kv_heads, is_noted):
    config = {"num_attention_heads": 6, "num_key_value_heads": kv_heads, "vocab_size": 8}
    done = pad(save(tmp_path / "model", {"a": torch.ones(1)}, config), tmp_path / "out")
    assert "note: vocab_size 8" in done.stdout
    assert ("note: num_key_value_heads" in done.stdout) == is_noted


def test_a_failed_write_leaves_nothing(model, tmp_path):
    done = pad(
        model,
        tmp_path / "out",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000)),
    )
    assert (done.returncode, "File too large" in done.stderr) == (3, True)
    assert list(tmp_path.iterdir()) == [model]


def test_a_killed_run_leaves_nothing_that_looks_complete_and_a_rerun_finishes(model, tmp_path):
    # Enough shards that their progress lines fill a pipe, so the run can't finish unread.
    (model / "model.safetensors.index.json").unlink()
    for number in range(40):
        save_file({f"extra.{number}": torch.ones(1)}, model / f"{number:0200}.safetensors")
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    out = tmp_path / "out"
    with subprocess.Popen([*COMMAND, "pad", model, "--tp", "3", "-o", out], stdout=writer) as run:
        os.close(writer)
        while os.read(reader, 1) not in (b"[", b""):
            pass
        run.kill()
    os.close(reader)
    assert run.returncode == -signal.SIGKILL
    assert not out.exists()
    assert list(tmp_path.rglob("config.json")) == [model / "config.json"]

    assert pad(model, out).returncode == 0
    assert set(tmp_path.iterdir()) == {model, out}


EXPERT = "model.layers.1.mlp.experts.0.gate_proj"
DAMAGE = {
    "config.json is missing": lambda model, _: (model / "config.json").unlink(),
    "config.json is not JSON": lambda model, _: (model / "config.json").write_text("{"),
    "must be a size": lambda model, w: save(model, w, MODEL | {"linear_num_heads": "2"}),
    "4 attention heads": lambda model, w: save(model, w, {"num_attention_heads": 4}),
    "must divide hidden_size, 2048": lambda model, w: save(
        model, w, MODEL | {"model_type": "deepseek_v2", "hidden_size": 2048}
    ),
    "the config has per_layer_config": lambda model, w: save(
        model, w, MODEL | {"per_layer_config": {"1": {"num_attention_heads": 2}}}
    ),
    "can't pad model.layers.0.self_attn.new_gate.weight": lambda model, w: save(
        model, w | {"model.layers.0.self_attn.new_gate.weight": torch.ones(4, 8)}
    ),
    "can't pad model.layers.1.mlp.experts.w13": lambda model, w: save(
        model, w | {"model.layers.1.mlp.experts.w13": torch.ones(2, 512, 8)}
    ),
    "is not a file": lambda model, _: (model / SHARDS[1]).unlink(),
    "cut short": lambda model, _: os.truncate(model / SHARDS[0], 9000),
    "not a safetensors file": lambda model, _: (model / SHARDS[0]).write_text("version https"),
    f"{EXPERT}.weight is [9, 8]": lambda model, w: save(
        model, w | {f"{EXPERT}.weight": torch.ones(9, 8)}
    ),
    f"can't pad {EXPERT}.codebook": lambda model, w: save(
        model, w | {f"{EXPERT}.codebook": torch.ones(256)}
    ),
    "no tensor has a name": lambda model, w: save(model, {f"x.{k}": v for k, v in w.items()}),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_refused_with_its_cause(model, weights, tmp_path, message):
    DAMAGE[message](model, weights)
    done = pad(model, tmp_path / "out")
    assert done.returncode == 2
    assert message in done.stderr
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("out", [".", "padded", ".."])
def test_the_command_overwrites_nothing(model, out):
    before = contents(model)
    done = pad(model, model / out)
    assert (done.returncode, "choose another with -o" in done.stderr) == (2, True)
    assert contents(model) == before
