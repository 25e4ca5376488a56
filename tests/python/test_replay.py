"""`isobit replay`, and the records that it reads."""

import json
import re
from pathlib import Path

import pytest
import seeded_model
import torch
from exact_models import FOUR_BITS, MODELS, four_bit_model, random_model, save_coarse_fp8, scores_of
from helpers import DEVICE, run_command

import isobit
from isobit.exact import records

exact = pytest.importorskip("isobit.transformers")
from isobit.exact._replay import replay  # noqa: E402

REQUESTS = [([5, 17, 80, 3, 44, 9, 61], [12, 99, 7]), ([8], [31, 2])]
# Ten of bench/serving_exact.py's requests on an H100. The last decodes across a segment's end.
SERVED = Path(__file__).with_name("seeded_model.jsonl")


def serve(model, folder=None):
    """Saves the model, and returns the records that it would serve on an H100."""
    if folder:
        model.save_pretrained(folder)
    lines = []
    for prompt, completion in REQUESTS:
        with isobit.interpreting("sm_90a"):
            scores = [None, *scores_of(exact.make_exact(model), prompt + completion)]
        lines.append(
            {
                "prompt_token_ids": prompt,
                "prompt_logprobs": scores[: len(prompt)],
                "token_ids": list(completion),
                "logprobs": scores[len(prompt) :],
            }
        )
    return lines


def written(folder, *lines):
    texts = (each if isinstance(each, str) else json.dumps(each) for each in lines)
    (folder / "records.jsonl").write_text("\n".join(texts))
    return folder / "records.jsonl"


def status_of(folder, lines, target="sm_90a"):
    return replay(str(folder), records.read(written(folder, *lines)), target, "")


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_the_bits_of_make_exact(name, tmp_path, capsys):
    assert status_of(tmp_path, serve(MODELS[name](), tmp_path)) == 0
    assert "all 11 log-probabilities of 2 records" in capsys.readouterr().out


@pytest.mark.parametrize("format", FOUR_BITS)
def test_a_4_bit_checkpoint_gives_them_too(format, tmp_path):
    assert status_of(tmp_path, serve(four_bit_model(format, tmp_path))) == 0


@pytest.mark.parametrize("by_rows", [False, True], ids=["matrices", "rows"])
def test_fp8_with_coarse_scales_is_near_its_model(by_rows, tmp_path, capsys):
    model = save_coarse_fp8("glm4_moe", tmp_path, by_rows)
    for token in (3, 4, 5):
        status_of(tmp_path, [{"prompt_token_ids": [token], "token_ids": [9], "logprobs": [0]}])
        given = float(re.search("the model gives (.*)", capsys.readouterr().out)[1])
        expected = model(torch.tensor([[token]])).logits[0, 0].float().log_softmax(0)[9]
        assert given == pytest.approx(expected.item(), abs=0.2)


def test_a_stored_record_of_vllm_replays(tmp_path):
    seeded_model.save(tmp_path)
    assert replay(str(tmp_path), records.read(SERVED), "sm_90a", "") == 0


@pytest.mark.skipif(
    DEVICE == "cpu" or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)
def test_make_exact_on_a_gpu_has_the_stored_records_bits(tmp_path):
    from transformers import AutoModelForCausalLM

    seeded_model.save(tmp_path)
    model = exact.make_exact(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE))
    for record in records.read(SERVED):
        assert scores_of(model, record.tokens) == record.served[1:]


def test_one_changed_token_weight_or_bit_is_caught(tmp_path, capsys):
    model = random_model("qwen3_moe")
    lines = serve(model, tmp_path)

    def finding(lines):
        assert status_of(tmp_path, lines) == 1
        return capsys.readouterr().out

    assert ":1: token_ids[1], the token 98," in finding([lines[0] | {"token_ids": [12, 98, 7]}])
    nudged = torch.tensor(lines[1]["logprobs"]).nextafter(torch.zeros(2)).tolist()
    said = finding([lines[0], lines[1] | {"logprobs": nudged, "id": "b"}])
    assert ":2 (id 'b'): token_ids[0], the token 31," in said
    assert "1 of 2 records differ" in said
    assert "may have lost digits" in said
    model.model.layers[0].self_attn.v_proj.weight.data[3, 5] += 0.0625
    model.save_pretrained(tmp_path)
    assert ":1: prompt_token_ids[" in (said := finding(lines))
    assert "lost digits" not in said


def test_a_servers_choices_replay_and_empty_ones_are_counted(tmp_path, capsys):
    line = serve(random_model("llama"), tmp_path)[0]
    pairs = zip(line["prompt_token_ids"], line["prompt_logprobs"], strict=True)
    choice = line | {"index": 0, "text": "a", "finish_reason": "length", "stop_reason": None}
    choice["logprobs"] = {"token_logprobs": line["logprobs"], "tokens": ["a", "", ""]}
    choice["prompt_logprobs"] = [x and {token: {"logprob": x, "rank": 2}} for token, x in pairs]
    empty = {"prompt_token_ids": [5], "token_ids": [], "logprobs": {"token_logprobs": []}}
    assert status_of(tmp_path, [empty, choice]) == 0
    assert re.match("skipped 1 of 2 records.*\nall 9 log-prob", capsys.readouterr().out)
    with pytest.raises(ValueError, match="holds no record with a log-probability"):
        status_of(tmp_path, [empty])


def test_the_command_tells_the_matrix_units_apart(tmp_path):
    path = written(tmp_path, records.HEADER, *serve(MODELS["qwen3_moe-fp8"](), tmp_path))
    done = run_command("replay", tmp_path, path, "--target", "sm_80")
    assert (done.returncode, done.stderr) == (1, "")
    assert re.match(r".*records.jsonl:2: .* was served with the log-probability -\d", done.stdout)


GOOD = {"prompt_token_ids": [1, 2], "token_ids": [3], "logprobs": [-1.5]}
BAD = {
    '{"prompt_token_ids": [1': "it is not JSON",
    "[1]": "must be a JSON object on one line",
    json.dumps(GOOD, indent=1): "must be a JSON object on one line",
    json.dumps(GOOD | {"logprobs": {"content": []}}): "logprobs must be a list",
    '{"format": "isobit-records", "version": 2}': "version 2, from a newer isobit",
    '{"format": "isobit-table", "version": 1}': "a line with a format or a version must be",
    json.dumps(GOOD | {"logprob": []}): "the key 'logprob' is unknown",
    json.dumps(GOOD | {"prompt_token_ids": []}): "prompt_token_ids must have a token",
    json.dumps(GOOD | {"token_ids": [-1]}): r"token_ids\[0\] must be a token's id",
    json.dumps(GOOD | {"token_ids": "abc"}): "token_ids must be a list",
    json.dumps(GOOD | {"logprobs": [-1, -2]}): "logprobs has 2 values for 1 tokens",
    json.dumps(GOOD | {"logprobs": [10**400]}): r"logprobs\[0\] must be an f32",
    json.dumps(GOOD | {"logprobs": [None]}): "no log-probability to compare",
    json.dumps(GOOD | {"prompt_logprobs": [-1, -1]}): "must start with null",
}


@pytest.mark.parametrize("line", BAD)
def test_a_bad_record_is_named_by_its_line(line, tmp_path):
    with pytest.raises(ValueError, match=f"records.jsonl:4: .*{BAD[line]}"):
        records.read(written(tmp_path, records.HEADER, "# A comment", GOOD, line))


def test_version_1_stays_readable(tmp_path):
    text = (
        '{"format":"isobit-records","version":1}\r\n{"id":7,"prompt_token_ids":[4,5],'
        '"prompt_logprobs":[null,-0.1],"token_ids":[6,7],"logprobs":[null,-2]}\r\n'
    )
    (tmp_path / "r").write_bytes(text.encode("utf-16"))
    (record,) = records.read(tmp_path / "r")
    assert record[1:] == ([4, 5, 6, 7], [None, torch.tensor(-0.1).item(), None, -2], 2)


def test_other_mistakes_are_named(tmp_path):
    model = random_model("llama")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds no record"):
        status_of(tmp_path, [records.HEADER])
    with pytest.raises(ValueError, match=":2: the token 100 is not among the model's 100"):
        status_of(tmp_path, [GOOD, GOOD | {"token_ids": [100]}])
    with pytest.raises(ValueError, match="sm_91"):
        status_of(tmp_path, [GOOD], "sm_91")
    model.model.save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match=r"lacks the prefix 'model\.'"):
        status_of(tmp_path / "base", [GOOD])
    model.model.layers[1].mlp.extra = torch.nn.Linear(2, 2, bias=False)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.extra\.weight belongs to a part"):
        status_of(tmp_path, [GOOD])
