"""Checkpoints as users really have them: each gives the right model, or a refusal that says why."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification

import qkconvert
from qkconvert.checkpoint.checkpoint import open_checkpoint

Q = "model.layers.1.self_attn.q_proj.weight"
INDEX = "model.safetensors.index.json"


def as_bin(folder, shards=1, **options):
    stored = tiny.tensors(folder)
    (folder / "model.safetensors").unlink()
    files = {name: f"pytorch_model{f'-{i % shards}' * (shards > 1)}.bin" for i, name in enumerate(stored)}
    for file in set(files.values()):
        torch.save({name: t for name, t in stored.items() if files[name] == file}, folder / file, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


def with_index(folder, file="shard.safetensors"):
    (folder / INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tiny.tensors(folder), file)}))
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    return folder / "shard.safetensors"


def renamed(rename):
    return lambda folder: tiny.edit_tensors(folder, lambda s: s.update({rename(n): s.pop(n) for n in list(s)}))


def with_tensor(name, tensor):
    return lambda folder: tiny.edit_tensors(folder, lambda stored: stored.update({name: tensor}))


def without_tensor(name):
    return lambda folder: tiny.edit_tensors(folder, lambda stored: stored.pop(name))


def with_config(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def with_file(name, content, instead_of=None):
    def damage(folder):
        (folder / name).write_bytes(content)
        if instead_of:
            (folder / instead_of).unlink()

    return damage


def with_strays(folder):
    with_index(folder)
    (folder / "original").mkdir()
    for name in ("consolidated.safetensors", "original/consolidated.safetensors"):
        save_file({Q: torch.zeros(1)}, folder / name)
    (folder / "params.json").write_text("{}")


def as_links(folder):
    blobs = folder.rename(folder.with_name("blobs"))
    folder.mkdir()
    for file in blobs.iterdir():
        (folder / file.name).symlink_to(file)


def with_own_code(folder):
    (folder / "own.py").write_text("raise SystemExit('the code was run')")
    tiny.edit_json(folder / "config.json", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})


HARMLESS = {
    "bin": as_bin,
    "sharded bin": lambda folder: as_bin(folder, 3),
    "bin from before torch 1.6": lambda folder: as_bin(folder, _use_new_zipfile_serialization=False),
    "no model prefix": renamed(lambda name: name.removeprefix("model.")),
    "compiled and wrapped": renamed(lambda name: f"module._orig_mod.{name}"),
    "cut from a wrapper": renamed(lambda name: name.replace("model.", "model.language_model.")),
    "cut from an older wrapper": renamed(lambda name: f"language_model.{name}"),
    "merged inside a PeftModel": renamed(lambda name: f"base_model.model.{name}"),
    "settings left by QLoRA": with_config(quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}),
    "rope buffers": with_tensor("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8)),
    "stray files": with_strays,
    "links": as_links,
    "code for the tokenizer alone": with_config(auto_map={"AutoTokenizer": "someone/else"}),
    "wrong dtype in config": with_config(dtype="bfloat16"),
    "tied in the config, but another head": with_config(tie_word_embeddings=True),
    "config with a BOM": lambda f: (f / "config.json").write_bytes(b"\xef\xbb\xbf" + (f / "config.json").read_bytes()),
}


@pytest.mark.parametrize("form", HARMLESS)
def test_other_forms_of_one_model_give_the_same_output(source, converted_of, out, form):
    HARMLESS[form](source)
    tiny.convert(source, out)
    expected, found = tiny.contents(converted_of()), tiny.contents(out)
    assert expected.keys() == found.keys()
    assert {name for name in found if found[name] != expected[name]} <= {"README.md", "qkconvert.json"}
    assert not any(path.is_symlink() for path in out.iterdir())
    assert all(safe_open(file, "pt").metadata() == {"format": "pt"} for file in out.glob("*.safetensors"))


@pytest.mark.parametrize(
    "stored", [["model.embed_tokens.weight"], ["lm_head.weight"], ["model.embed_tokens.weight", "lm_head.weight"]]
)
def test_tied_embeddings_stay_tied(tmp_path, out, stored):
    source = tiny.save(tmp_path / "source", tie_word_embeddings=True)
    embedding = tiny.tensors(source)["model.embed_tokens.weight"].clone()
    without_tensor("model.embed_tokens.weight")(source)
    for name in stored:
        with_tensor(name, embedding)(source)
    tiny.convert(source, out, init="ones")
    tiny.assert_same_but_for_norms(source, out)
    assert "lm_head.weight" not in tiny.tensors(out)


def test_experts_saved_fused(tmp_path, out):
    tiny.model("mixtral").save_pretrained(tmp_path / "source", save_original_format=False)
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    tiny.convert(tmp_path / "source", out, init="ones")
    tiny.assert_same_but_for_norms(tmp_path / "source", out)


def test_a_value_head_is_carried_over(source, out):
    with_tensor("v_head.summary.weight", torch.arange(3.0))(source)
    assert "v_head.summary.weight" in tiny.convert(source, out).warnings[0]
    assert tiny.tensors(out)["v_head.summary.weight"].tolist() == [0, 1, 2]


def test_added_tokens_without_an_embedding_give_a_warning(source, out):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["the", *(f"<extra {i}>" for i in range(9))][::-1])
    tokenizer.save_pretrained(source)
    assert "268 ids, but the embedding has only 264" in tiny.convert(source, out).warnings[0]


class Unsafe:
    def __reduce__(self):
        return os.getcwd, ()


def with_pickled_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({Q: Unsafe()}, folder / "pytorch_model.bin")


def with_each(change):
    return lambda folder: tiny.edit_tensors(folder, lambda s: s.update({name: change(t) for name, t in s.items()}))


def really_quantized(folder):
    with_config(quantization_config={"quant_method": "awq"})(folder)
    renamed(lambda name: name.replace("q_proj.weight", "q_proj.qweight"))(folder)


FAULTS = {
    "shard.safetensors is missing": lambda folder: with_index(folder).unlink(),
    "shard.safetensors is truncated": lambda folder: os.truncate(with_index(folder), 9000),
    "Git LFS pointer": with_file("model.safetensors", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "outside the model's folder": lambda folder: with_index(folder, "../source/shard.safetensors"),
    "more than named tensors": with_pickled_code,
    "its own model code (own.C": with_own_code,
    "(modeling_llama.LlamaForCausalLM,": with_config(
        auto_map={"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}
    ),
    "has no weights": lambda folder: (folder / "model.safetensors").unlink(),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "only GGUF": with_file("model.gguf", b"GGUF", instead_of="model.safetensors"),
    "PEFT adapter": with_file("adapter_config.json", b"{}", instead_of="config.json"),
    "quantized (bitnet)": with_config(quantization_config={"quant_method": "bitnet"}),
    "q_proj.qweight)": really_quantized,
    "DeepSpeed's own files": with_each(lambda tensor: tensor if tensor.ndim == 1 else torch.empty(0)),
    "flattened shards": with_each(lambda tensor: tensor.flatten()[:500]),
    "one rank's shard": with_each(lambda tensor: tensor.chunk(2)[0]),
    "merge_and_unload": renamed(lambda name: "base_model.model." + name.replace("q_proj", "q_proj.base_layer")),
    "unknown prefix": renamed(lambda name: f"policy.{name}"),
    f"quantized ({Q})": with_tensor(Q, torch.zeros(64, 32, dtype=torch.float8_e4m3fn)),
    "multimodal model (aria)": with_config(model_type="aria", text_config={}),
    "unsupported model_type 'gpt2'": with_config(model_type="gpt2"),
    "already has QK-norm (model.layers.0": with_tensor("model.layers.0.self_attn.q_norm.weight", torch.ones(16)),
    "no lm_head.weight": without_tensor("lm_head.weight"),
    f"lacks the tensor {Q}": without_tensor(Q),
    "holds model.layers.0.self_attn.q_proj.bias": with_tensor("model.layers.0.self_attn.q_proj.bias", torch.ones(64)),
    "holds model.layers.1.": with_config(num_hidden_layers=1),
    "but the config gives [32, 32]": with_config(head_dim=8),
    "not a multiple of num_key_value_heads": with_config(num_key_value_heads=3),
    "not a whole number from 1 to 1,024": with_config(num_hidden_layers=10**9),
    "as JSON": with_file("config.json", b'{"model_type": '),
    "nested deeper": with_file("config.json", b'{"a":' * 50_000 + b"1" + b"}" * 50_000),
    "larger than the limit": with_file("config.json", b" " * 5_000_000),
    "only tekken.json": with_file("tekken.json", b"{}", instead_of="tokenizer.json"),
    "doesn't load": with_file("tokenizer.json", b"{}"),
    "embedding has 100 rows": with_config(vocab_size=100),
}
ONLY_UNCONVERTIBLE = ("multimodal model (aria)",)
NOT_FINITE = (Q, "model.layers.0.mlp.up_proj.weight")


@pytest.mark.parametrize("message", FAULTS)
def test_every_command_refuses_a_faulty_source(source, converted_of, out, refused, message):
    FAULTS[message](source)
    assert message in refused(source, "--out", out)
    assert message in refused(source, "--out", out, "--dry-run")
    commands = [["heal", converted_of(), "--teacher", source, "--out", out]]
    if message not in ONLY_UNCONVERTIBLE:
        assert message in refused("inspect", source, "--out", out)
        commands.append(["verify", source, converted_of()])
    for arguments in commands:
        assert any(reason in refused(*arguments) for reason in (message, "was not converted from"))
    with pytest.raises(qkconvert.InputError):
        qkconvert.convert(source, out)


LAYOUTS = {
    "model_world_size_2_rank_0.pt": "verl.model_merger",
    "__0_0.distcp": "hidden .metadata",
    "model-rank0.safetensors": "one for each rank",
    "consolidated.00.pth": "Meta's or Mistral's own format",
    "model-00001-of-00002.safetensors": "without their index",
    "model.fp16.safetensors": "rename the file to model.safetensors",
    "adapter_model.safetensors": "without its adapter_config.json",
}


@pytest.mark.parametrize("file", LAYOUTS)
def test_weights_in_another_layout_are_named_with_or_without_a_config(source, out, refused, file):
    (source / file).parent.mkdir(exist_ok=True)
    (source / "model.safetensors").rename(source / file)
    assert LAYOUTS[file] in refused(source, "--out", out)
    (source / "config.json").unlink()
    assert LAYOUTS[file] in refused(source, "--out", out)


def test_a_runs_folder_points_to_its_checkpoints(source, out, refused):
    assert "hold models: source." in refused(source.parent, "--out", out)


def save_as(form, folder, model):
    """Beside whatever is there. Returns the files, of which the first names the save."""
    scratch = folder.with_name("scratch")
    model.save_pretrained(scratch, max_shard_size="60KB" if "shards" in form else "1GB")
    if form == "bin":
        as_bin(scratch)
    files = sorted(scratch.glob("*model*"), key=lambda file: (file.suffix != ".json", file.name))
    return [file.rename(folder / file.name) for file in files[form == "loose shards" :]]


def fine_tuned():
    model = tiny.model()
    model.model.layers[1].self_attn.v_proj.weight.data += 1e-3
    return model


def backdate(files):
    for file in files:
        os.utime(file, (1e9, 1e9))


@pytest.mark.parametrize(
    ("preferred", "other"), [("single", "shards"), ("single", "bin"), ("shards", "bin"), ("single", "loose shards")]
)
def test_two_saves_in_one_folder(source, out, refused, preferred, other):
    (source / "model.safetensors").unlink()
    used, passed_over = save_as(preferred, source, tiny.model()), save_as(other, source, fine_tuned())
    assert f"both {used[0].name} and " in refused(source, "--out", out)  # as after a copy, when their ages say nothing
    backdate(used)
    assert passed_over[0].name[:10] in refused(source, "--out", out).partition(" and ")[2]
    backdate(passed_over)
    for file in used:
        file.touch()
    assert f"{used[0].name} is the newer" in tiny.convert(source, out, dry_run=True).warnings[0]
    if other != "loose shards":
        for file in used:
            file.unlink()
        tiny.convert(source, out, init="ones", tokens=64)
        tiny.assert_same_but_for_norms(fine_tuned(), out)


def test_one_model_in_two_formats_and_dtypes_draws_no_warning(source, out):
    save_as("bin", source, tiny.model(dtype=torch.bfloat16))
    (source / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "never downloaded.bin"}}')
    assert tiny.convert(source, out, dry_run=True).warnings == []


def test_master_weights_under_a_narrower_config_draw_a_warning(source, out):
    with_config(dtype="bfloat16")(source)
    (warning,) = tiny.convert(source, out, dry_run=True).warnings
    assert "at twice the memory" in warning and 'dtype="bfloat16"' in warning


def test_a_llama_whose_heads_do_not_divide_its_width(tmp_path, out):
    source = tiny.save(tmp_path / "source", "mistral", num_attention_heads=6, sliding_window=None)
    same_arithmetic = tiny.load(source)
    tiny.edit_json(source / "config.json", model_type="llama", architectures=["LlamaForCausalLM"])
    tiny.convert(source, out, init="ones", tokens=64)
    tiny.assert_same_but_for_norms(same_arithmetic, out)


@pytest.mark.parametrize(
    ("auto", "is_tied", "output"),
    [
        (AutoModelForSequenceClassification, True, "logits"),
        (AutoModelForSequenceClassification, False, "logits"),
        (AutoModel, False, "last_hidden_state"),
    ],
)
def test_a_config_that_names_the_wrong_class_is_mended_as_the_message_says(
    tmp_path, out, refused, auto, is_tied, output
):
    source = tiny.save(tmp_path / "source", auto=auto, tie_word_embeddings=is_tied, num_labels=1)
    expected = tiny.load(source, auto)(tiny.IDS[:1])[output]
    tiny.edit_json(source / "config.json", drop=["id2label", "label2id"], architectures=["LlamaForCausalLM"])
    keys = re.findall(r'"architectures": \[.*?\]|"num_labels": \d+', refused(source, "--out", out))
    tiny.edit_json(source / "config.json", **json.loads(f"{{{','.join(keys)}}}"))
    tiny.convert(source, out, init="ones", tokens=64)
    assert torch.equal(tiny.without_norms(tiny.load(out, auto))(tiny.IDS[:1])[output], expected)


@pytest.mark.parametrize(
    ("saved", "stale"), [({"vocab_size": 272}, {"vocab_size": 264}), ({"tie_word_embeddings": True}, {})]
)
def test_a_stale_config_is_mended_as_the_message_says(tmp_path, out, refused, saved, stale):
    source = tiny.save(tmp_path / "source", **saved)
    tiny.edit_json(source / "config.json", tie_word_embeddings=False, **stale)
    assert json.dumps(saved).strip("{}") in refused(source, "--out", out)
    tiny.edit_json(source / "config.json", **saved)
    assert tiny.convert(source, out, dry_run=True).warnings == []


@pytest.mark.parametrize("name", NOT_FINITE)
def test_nan_is_refused_by_the_tensors_name(source, out, refused, name):
    tiny.edit_tensors(source, lambda stored: stored[name][0].fill_(torch.nan))
    assert f"{name} holds NaN" in refused(source, "--out", out, "--tokens", 256)


@pytest.mark.parametrize("style", ["qwen3", "cosine"])
def test_our_own_output_is_not_converted_again(converted_of, out, refused, style):
    assert "already has QK-norm" in refused(converted_of(style=style), "--out", out)


def test_model_code_is_refused_even_if_trusted_and_can_be_disowned(source, source_of, out, refused):
    with_own_code(source)
    assert "give --config a copy of config.json without" in refused(source, "--out", out, "--trust-remote-code")
    assert tiny.convert(source, out, config=source_of() / "config.json", dry_run=True).warnings == []


def test_a_model_with_norms_and_its_own_code_is_not_cooled(converted_of, tmp_path, out, refused):
    with_own_code(folder := shutil.copytree(converted_of(), tmp_path / "normed"))
    assert "own model code" in refused(folder, "--out", out, "--max-logit", 50)


@pytest.mark.parametrize(
    ("repository", "code", "is_stock"),
    [
        ("", "# Copyright 2024 Microsoft\nraise SystemExit('the code was run')\ndef forward(): ...", True),
        ("microsoft/Phi-3-mini-4k-instruct--", None, True),
        ("someone/Phi-3-mini-4k-instruct--", None, False),
        ("", "import transformers\nclass Phi3ForCausalLM(transformers.Phi3ForCausalLM):\n  def forward(): ...", False),
    ],
)
def test_only_microsofts_code_for_phi3_counts_as_stock(source_of, tmp_path, out, refused, repository, code, is_stock):
    source = shutil.copytree(source_of("phi3"), tmp_path / "phi3")
    with_config(auto_map={"AutoModelForCausalLM": f"{repository}modeling_phi3.Phi3ForCausalLM"})(source)
    if code:
        (source / "modeling_phi3.py").write_text(code)
    if is_stock:
        assert "Qwen3ForCausalLM" in tiny.convert(source, out, dry_run=True).architecture
    else:
        assert "own model code" in refused(source, "--out", out)


def test_narrow_weights_under_an_fp32_config_still_load_in_fp32(tmp_path, out):
    with_config(dtype="float32")(source := tiny.save(tmp_path / "source", dtype=torch.bfloat16))
    tiny.convert(source, out, init="ones", tokens=64)
    assert AutoModel.from_pretrained(out).dtype == AutoModel.from_pretrained(source).dtype == torch.float32
    assert {tensor.dtype for tensor in tiny.tensors(out).values()} == {torch.bfloat16}


def test_settling_a_tied_head_leaves_the_opened_checkpoint_alone(source):
    with_config(tie_word_embeddings=True)(source)
    opened = open_checkpoint(source)
    assert (opened.downloaded().config.tie_word_embeddings, opened.config.tie_word_embeddings) == (False, True)
    with_tensor("lm_head.weight", tiny.tensors(source)["model.embed_tokens.weight"].clone())(source)
    opened = open_checkpoint(source)
    assert ("lm_head.weight" in opened.downloaded().tensors, "lm_head.weight" in opened.tensors) == (False, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--headroom", "nan"], "--headroom"),
        (["--tokens", "0"], "--tokens"),
        (["--device", "gpu"], "device 'gpu'"),
        (["--seq-len", "4096"], "context of 256"),
        (["--revision", "main"], "no revisions"),
        (["--data", "no.txt"], "no.txt"),
    ],
)
def test_bad_options(source, out, refused, arguments, message):
    assert message in refused(source, "--out", out, *arguments)


def test_a_mistyped_alias(out, refused):
    assert "Did you mean 'llama-3-8b'?" in refused("llama3-8b", "--out", out)


JUNK = st.sampled_from([None, True, -1, 0, 1, 3, 2**70, 0.5, float("nan"), "", "x", [], [1], ["x", "y"], {}, {"a": {}}])


@settings(max_examples=120)
@given(st.sampled_from(list(tiny.FAMILIES)), st.data())
def test_a_mutated_config_or_index_converts_or_is_refused(source_of, family, data):
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(source_of(family), Path(folder, "source"))
        with_index(source)
        path = source / data.draw(st.sampled_from(["config.json"] * 5 + [INDEX]))
        content = node = json.loads(path.read_text())
        key = data.draw(st.sampled_from(sorted(node)))
        if isinstance(node[key], dict) and data.draw(st.booleans()):
            node, key = node[key], data.draw(st.sampled_from(sorted(node[key])))
        node[key] = data.draw(JUNK)
        path.write_text(json.dumps(content))
        try:
            tiny.convert(source, Path(folder, "out"), init="ones", tokens=64)
        except qkconvert.InputError:
            assert os.listdir(folder) == ["source"]  # noqa: PTH208
        else:
            assert len(tiny.tensors(Path(folder, "out"))) == len(tiny.tensors(source)) + 4
