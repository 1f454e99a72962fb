"""`revert` gives the source's class again, which computes what the normed model did. transformers is the judge."""

import json
import shutil

import peft
import pytest
import tiny
import tiny_vision_language as wrapped
import torch
from offsets import kl_over, with_offsets
from safetensors.torch import save_file
from sentencepiece import SentencePieceTrainer
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, LlamaTokenizer

import qkconvert
from qkconvert.fit.reverting import Projection, fit_without_norms

STORED = tiny.STORED
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 64}
CLOSE = 0.01
USUAL = ("llama", "qwen2", "mixtral", "phi4-mini")


def revert(model, out, **options):
    return qkconvert.revert(model, out, **{"tokens": tiny.TOKENS} | options)


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def config_of(folder):
    config = json.loads((folder / "config.json").read_text())
    return {key: value for key, value in config.items() if key != "transformers_version"}


def saved(model, folder):
    """As a trainer saves: no qkconvert.json."""
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def without_note(converted, folder):
    shutil.copytree(converted, folder)
    tiny.edit_json(folder / "config.json", drop=["qk_norm_source"])
    return folder


def distance(one, other, part):
    """Between two models' tensors of that name, over the length of the first's."""
    names = [name for name in one.state_dict() if part in name]
    a, b = (torch.cat([model.get_parameter(name).flatten() for name in names]) for model in (one, other))
    return ((a - b).norm() / a.norm()).item()


@pytest.mark.parametrize("family", [*USUAL, *slow(*sorted(tiny.ALL_FAMILIES.keys() - USUAL))])
def test_a_trainers_folder_gets_its_sources_config_and_tensor_names(family, source_of, converted_of, tmp_path, out):
    normed, source = tiny.load(converted_of(family)), source_of(family)
    report = revert(saved(normed, tmp_path / "trained"), out, like=source)

    assert config_of(out) == config_of(source)
    before, after = tiny.tensors(source), tiny.tensors(out)
    assert before.keys() == after.keys()
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed in ({"q_proj", "k_proj"}, {"qkv_proj"})
    assert report.passed
    assert report.cosine > 0.85
    assert tiny.kl(normed, tiny.load(out)) < CLOSE


@pytest.mark.parametrize("style", ["per-head", *slow("cosine", "full-width")])
def test_every_style_of_norm_is_folded_out(style, converted_of, out):
    revert(converted_of(style=style), out)
    assert not list(out.glob("*.py"))
    assert tiny.kl(tiny.load(converted_of(style=style)), tiny.load(out)) < CLOSE


def test_the_check_is_transformers_kl_and_nothing_of_ours_is_left(tmp_path, out, cli):
    source = tiny.save(tmp_path / "source", rope_parameters=LLAMA_3)
    tiny.convert(source, tmp_path / "converted")
    code, stdout, _ = cli("revert", tmp_path / "converted", "--out", out, "--tokens", tiny.TOKENS, "--json")

    assert code == 0
    assert "lm_config" in config_of(tmp_path / "converted")
    assert config_of(out) == config_of(source)
    assert type(AutoTokenizer.from_pretrained(out)) is type(AutoTokenizer.from_pretrained(source))
    kl = tiny.kl(tiny.load(tmp_path / "converted"), tiny.load(out))
    assert kl / 3 < json.loads(stdout)["kl"] < kl * 3
    assert "no longer bounded" in (out / "README.md").read_text()
    assert not [name for name, content in tiny.contents(out).items() if str(tmp_path).encode() in content]


def test_like_undoes_the_rotation_and_scale_and_changes_no_logit(source_of, converted_of, tmp_path):
    normed = tiny.load(converted_of())
    torch.manual_seed(0)
    for layer in normed.model.layers:  # a turn of each pair, and a scale that moves from q to k
        angle, scale = torch.rand(2, 1, 8, 1) * 6, torch.rand(8).repeat(2) + 0.5
        attention = layer.self_attn
        is_ballast_pair = attention.q_norm.weight.view(2, 8).amin(0) < 1e-3
        angle[:, :, is_ballast_pair] = 0
        for projection in (attention.q_proj, attention.k_proj):
            pairs = torch.complex(*projection.weight.data.view(2, -1, 2, 8, 32).unbind(2)) * (1j * angle).exp()
            projection.weight.data = torch.stack([pairs.real, pairs.imag], 2).view(-1, 32)
        attention.q_norm.weight.data /= scale
        attention.k_norm.weight.data *= scale
    turned = saved(normed, tmp_path / "turned")
    revert(turned, tmp_path / "plain")
    revert(turned, tmp_path / "like", like=source_of())

    source, plain, like = map(tiny.load, (source_of(), tmp_path / "plain", tmp_path / "like"))
    assert tiny.kl(plain, like) < 1e-8
    for part in ("q_proj", "k_proj"):
        assert distance(source, plain, part) > 0.8
        assert distance(source, like, part) < 0.1


def test_like_keeps_the_pair_that_stands_in_for_qwen2s_offsets(tmp_path, out):
    source, converted = with_offsets(tmp_path / "source", 1e5, 8192), tmp_path / "converted"
    tiny.convert(source, converted)
    assert revert(converted, out, like=source).passed
    assert max(kl_over(96, source, out), kl_over(8192, source, out)) < 0.004
    soup = tiny.load(source)
    for own, other in zip(soup.parameters(), tiny.load(out).parameters(), strict=True):
        own.data.lerp_(other.data, 0.5)
    assert kl_over(8192, source, saved(soup, tmp_path / "soup")) < 0.004


def test_a_patched_model_reverts_and_its_note_has_no_path(source_of, tmp_path, out):
    model = tiny.load(source_of())
    qkconvert.patch(model, tiny.tokenizer(), tokens=tiny.TOKENS)
    folder = saved(model, tmp_path / "trained")
    assert str(source_of()) not in (folder / "config.json").read_text()
    revert(folder, out)
    assert config_of(out) == config_of(source_of())


@pytest.mark.parametrize("name", ["llava", *slow("qwen2_vl", "ministral3")])
def test_a_vision_language_model_reverts_whole(name, tmp_path, out, monkeypatch):
    wrapped.draw_small(monkeypatch)
    source = wrapped.save(tmp_path / "source", name)
    tiny.convert(source, tmp_path / "converted")
    normed = wrapped.load(tmp_path / "converted")
    for part in (normed, wrapped.tokenizer(), wrapped.image_processor(name)):
        part.save_pretrained(tmp_path / "trained")
    assert revert(tmp_path / "trained", out, like=source).cosine > 0.9

    assert config_of(out) == config_of(source)
    before, after = tiny.tensors(source), tiny.tensors(out)
    assert before.keys() == after.keys()
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "k_proj"}
    wrapped.load(out)


def test_like_restores_the_sentencepiece_file_that_a_trainer_drops(tmp_path, out):
    source, converted = tmp_path / "source", tmp_path / "converted"
    tiny.model(vocab_size=320).save_pretrained(source)
    options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True, "minloglevel": 2}
    with (source / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(sentence_iterator=iter(tiny.TEXTS), model_writer=file, **options)
    LlamaTokenizer.from_pretrained(source).save_pretrained(source)
    tiny.convert(source, converted)
    (converted / "tokenizer.model").unlink()

    assert not revert(converted, out, like=source).warnings
    assert (out / "tokenizer.model").read_bytes() == (source / "tokenizer.model").read_bytes()


def test_like_an_unrelated_model_fails_the_check(converted_of, tmp_path, out):
    other = tiny.model()
    for name, parameter in other.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            parameter.data.normal_()
    report = revert(converted_of(), out, like=saved(other, tmp_path / "other"))
    assert "merging the two would wreck both" in report.failures()[0]
    assert tiny.kl(tiny.load(converted_of()), tiny.load(out)) < CLOSE


def test_a_model_that_depends_on_its_norms_fails_and_says_so(converted_of, tmp_path, out, cli):
    normed = tiny.load(converted_of())
    for layer, ballast in zip(normed.model.layers, normed.config.qk_norm_ballast, strict=True):
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight.data.view(-1, 16, 32)[:, ballast["k_channels"]] = 0
        layer.self_attn.o_proj.weight.data *= 3
    code, _, stderr = cli("revert", saved(normed, tmp_path / "trained"), "--out", out, "--tokens", tiny.TOKENS)
    assert code == 3
    assert "has come to depend on its norms" in stderr
    assert "failed its self-check" in (out / "README.md").read_text()
    assert tiny.kl(normed, tiny.load(out)) > 0.05


def with_trained_biases(converted, *projections):
    model = tiny.load(converted)
    torch.manual_seed(0)
    for layer in model.model.layers:
        for projection in projections:
            getattr(layer.self_attn, projection).bias.data.normal_(std=0.5)
    return model


def test_added_biases_that_never_trained_are_dropped(source_of, converted_of, out):
    revert(converted_of(bias=True), out)
    assert config_of(out) == config_of(source_of())
    assert tiny.kl(tiny.load(converted_of(bias=True)), tiny.load(out)) < CLOSE


@pytest.mark.parametrize("projections", [("v_proj",), ("v_proj", "o_proj")])
def test_llama_keeps_biases_that_have_trained(projections, converted_of, tmp_path, out):
    trained = with_trained_biases(converted_of(bias=True), *projections)
    folder = saved(trained, tmp_path / "trained")
    if "o_proj" not in projections:
        tiny.edit_tensors(folder, lambda stored: [stored.pop(name) for name in list(stored) if "o_proj.bias" in name])
    assert revert(folder, out).adds_biases
    assert "model.layers.0.self_attn.o_proj.bias" in tiny.tensors(out)
    assert tiny.kl(trained, tiny.load(out)) < CLOSE


def test_a_class_without_biases_makes_up_for_them_in_its_weights(source_of, converted_of, tmp_path, out):
    converted = converted_of("mistral", bias=True)
    trained = with_trained_biases(converted, "q_proj", "v_proj")
    revert(saved(trained, tmp_path / "trained"), out)
    assert config_of(out) == config_of(source_of("mistral"))
    assert tiny.kl(trained, tiny.load(out)) < tiny.kl(trained, tiny.load(converted)) / 5


def test_an_output_bias_that_qwen2_cannot_hold_counts_in_the_check(converted_of, tmp_path, out):
    trained = with_trained_biases(converted_of("qwen2"), "o_proj")
    for layer in trained.model.layers:
        layer.self_attn.o_proj.bias.data *= 4
    report = revert(saved(trained, tmp_path / "trained"), out)
    assert "the output bias that was dropped" in report.failures()[0]
    assert not [name for name in tiny.tensors(out) if "o_proj.bias" in name]


def test_what_training_changed_in_the_config_is_carried(converted_of, tmp_path, out):
    changes = {"rope_parameters": LLAMA_3, "max_position_embeddings": 512, "pad_token_id": 1, "sliding_window": 40}
    fields = config_of(converted_of("mistral")) | changes | {"num_labels": 3}
    config = AutoConfig.for_model(**{key: value for key, value in fields.items() if key != "rope_scaling"})
    trained = AutoModelForSequenceClassification.from_pretrained(converted_of("mistral"), config=config)
    trained.resize_token_embeddings(272, mean_resizing=False)
    revert(saved(trained, tmp_path / "trained"), out)

    reverted = tiny.load(out, AutoModelForSequenceClassification)
    assert type(reverted).__name__ == "MistralForSequenceClassification" == config_of(out)["architectures"][0]
    assert {key: getattr(reverted.config, key) for key in changes} == changes
    assert (reverted.config.vocab_size, reverted.config.num_labels) == (272, 3)
    assert torch.allclose(tiny.logits(reverted), tiny.logits(trained), atol=0.2)


def test_a_setting_that_the_source_cannot_express_is_refused(converted_of, tmp_path, out, refused):
    folder = shutil.copytree(converted_of(), tmp_path / "trained")
    tiny.edit_json(folder / "config.json", use_sliding_window=True, sliding_window=24, max_window_layers=0)
    assert "Llama has no form of its" in refused("revert", folder, "--out", out)


def test_an_adapter_is_merged_with_its_gains_and_saved_in_its_bases_dtype(tmp_path, out):
    converted = tmp_path / "converted"
    tiny.convert(tiny.save(tmp_path / "source", dtype=torch.bfloat16), converted)
    settings = peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"], modules_to_save=["k_norm"])
    trained = peft.get_peft_model(tiny.load(converted), settings)
    torch.manual_seed(0)
    for name, parameter in trained.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.05)
        elif "modules_to_save" in name:
            parameter.data *= 1.5
    trained.save_pretrained(tmp_path / "adapter")
    revert(tmp_path / "adapter", out)
    assert {tensor.dtype for tensor in tiny.tensors(out).values()} == {torch.bfloat16}
    merged = trained.merge_and_unload()
    for parameter in merged.parameters():
        parameter.data = parameter.data.bfloat16().float()
    assert tiny.kl(merged, tiny.load(out)) < tiny.kl(merged, tiny.load(converted)) / 3
    assert distance(merged, tiny.load(out), "up_proj") < 1e-4


def test_experts_that_were_saved_in_one_tensor_get_mixtrals_names(source_of, converted_of, tmp_path, out):
    normed = tiny.load(converted_of("mixtral"))
    folder = saved(normed, tmp_path / "trained")
    save_file(normed.state_dict(), folder / "model.safetensors")
    revert(folder, out)
    before, after = tiny.tensors(source_of("mixtral")), tiny.tensors(out)
    assert all(torch.equal(after[name], tensor) for name, tensor in before.items() if "block_sparse_moe" in name)


@pytest.mark.parametrize("family", ["llama", "mixtral", *slow("qwen2", "mistral", "ministral", "phi4-mini")])
def test_without_the_note_the_record_names_the_source(family, source_of, converted_of, tmp_path, out):
    revert(without_note(converted_of(family), tmp_path / "early"), out)
    assert config_of(out)["model_type"] == config_of(source_of(family))["model_type"]
    assert tiny.kl(tiny.load(converted_of(family)), tiny.load(out)) < CLOSE


@pytest.mark.parametrize("stored", ["0.3.0/converted", *slow("0.3.0/rescued", "v1/healed", "v1/per-head")])
def test_an_earlier_releases_folder_reverts_by_its_record(stored, out):
    report = revert(STORED / stored, out)
    record = json.loads((STORED / stored / "qkconvert.json").read_text())
    assert config_of(out)["model_type"] == record["source"]["model_type"]
    assert not {"id2label", "auto_map", "layer_types", "qk_norm_ballast"} & config_of(out).keys()
    assert tiny.kl(tiny.load(STORED / stored), tiny.load(out)) < 3 * report.kl < 0.15


def test_a_stopped_run_carries_on_to_the_same_files(source_of, converted_of, tmp_path, out, monkeypatch):
    revert(converted_of(), tmp_path / "whole", like=source_of())
    fits = []

    def stopping(*arguments):
        fits.append(arguments)
        if len(fits) == 2:
            raise KeyboardInterrupt
        return fit_without_norms(*arguments)

    monkeypatch.setattr("qkconvert.engine.walk.SECONDS_PER_BYTE_SAVED", 0)
    monkeypatch.setattr("qkconvert.engine.reverting.fit_without_norms", stopping)
    with pytest.raises(KeyboardInterrupt):
        revert(converted_of(), out, like=source_of())
    assert not out.exists()
    revert(converted_of(), out, like=source_of())
    assert len(fits) == 3
    assert tiny.contents(out) == tiny.contents(tmp_path / "whole")


def test_without_note_or_record_it_asks_for_like(source_of, converted_of, tmp_path, out, refused):
    folder = without_note(converted_of(), tmp_path / "early")
    (folder / "qkconvert.json").unlink()
    assert "Give --like" in refused("revert", folder, "--out", out)
    revert(folder, out, like=source_of())
    assert config_of(out) == config_of(source_of())


@pytest.mark.parametrize("family", ["granite", "qwen2_moe"])
def test_an_earlier_releases_folded_constants_are_unfolded(family, out, refused):
    source, converted = (STORED / "0.3.0" / family / part for part in ("source", "converted"))
    assert "Give --like" in refused("revert", converted, "--out", out)
    revert(converted, out, like=source)
    before, after = tiny.tensors(source), tiny.tensors(out)
    assert before.keys() == after.keys()
    for name in before.keys() - {name for name in before if "q_proj" in name or "k_proj" in name}:
        assert torch.allclose(before[name], after[name], rtol=1e-2, atol=1e-2), name
    assert tiny.kl(tiny.load(converted), tiny.load(out)) < CLOSE


def test_bad_input_is_refused_and_an_earlier_output_is_kept(source_of, converted_of, tmp_path, out, refused):
    converted, wider = converted_of(), tiny.save(tmp_path / "wider", hidden_size=64)
    assert "has no QK-norm to remove" in refused("revert", source_of(), "--out", out)
    assert "has QK-norm itself" in refused("revert", converted, "--out", out, "--like", converted)
    assert "another shape" in refused("revert", converted, "--out", out, "--like", wider)
    assert "inputs are never written to" in refused("revert", converted, "--out", source_of(), "--like", source_of())
    assert revert(converted, out, dry_run=True).architecture == "LlamaForCausalLM"
    assert not out.exists()
    revert(converted, out)
    assert "--overwrite" in refused("revert", converted, "--out", out)
    assert revert(converted, out, overwrite=True).passed
    assert qkconvert.verify(converted, out, tokens=256).kl < CLOSE
    assert tiny.convert(out, tmp_path / "again").passed


def test_the_fit_gives_the_attention_sink_the_key_that_the_norm_gave_it():
    torch.manual_seed(0)
    x_BTD, k_KdD = torch.randn(4, 256, 24), torch.randn(2, 8, 24)
    x_BTD[..., 0], x_BTD[:, 0] = 0, torch.eye(24)[0] * 5  # the first token has a direction to itself
    k_KdD[..., 0] *= 0.1  # and a short key, which the norm lengthens tenfold
    norm = torch.nn.RMSNorm(8, elementwise_affine=False)
    (fitted,) = fit_without_norms([Projection(k_KdD, norm)], lambda: [(x_BTD, torch.ones(4, 256))], False, False)
    expected = norm(k_KdD @ x_BTD[0, 0])
    assert (fitted @ x_BTD[0, 0] - expected).norm() < 0.2 * expected.norm()
