"""Vision-language wrappers and Ministral 3, against transformers' plain forward."""

import functools
import json
import shutil
import subprocess
import sys

import pytest
import tiny
import tiny_vision_language as wrapped
import torch
import transformers
from tiny_vision_language import VISION_LANGUAGE_MODELS

import qkconvert
from qkconvert.checkpoint.checkpoint import open_checkpoint
from qkconvert.data.images import selector_for
from qkconvert.data.windows import Window
from qkconvert.engine.model import Model
from qkconvert.engine.walk import Walk
from qkconvert.options import TextOptions

OURS = ("ministral3", "qwen2_vl", "qwen2_5_vl")
UNJUDGED = {"max_kl": 1000}  # random towers make these models chaotic, so their KL says little


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    wrapped.draw_small(monkeypatch)


@pytest.fixture(scope="module")
def vision_language_of(tmp_path_factory):
    return functools.cache(lambda name: wrapped.save(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def normed(vision_language_of, tmp_path_factory):
    @functools.cache
    def converted(name, init="ballast"):
        out = tmp_path_factory.mktemp("normed") / "out"
        tiny.convert(vision_language_of(name), out, init=init, **UNJUDGED)
        return out

    return converted


def close(a, b):
    torch.testing.assert_close(a, b, atol=2e-4, rtol=1e-4)


def kl_after(start, a, b):
    a, b = (logits[0, start:].double().log_softmax(-1) for logits in (a, b))
    return (a.exp() * (a - b)).sum(-1)


@pytest.mark.parametrize("name", VISION_LANGUAGE_MODELS)
def test_without_its_norms_a_wrapper_is_its_source(vision_language_of, normed, name):
    source, converted = wrapped.load(vision_language_of(name)), wrapped.load(normed(name, "ones"))
    assert type(converted).__module__.startswith("qkconvert." if name in OURS else "transformers.")
    assert converted.config.architectures == [type(converted).__name__]
    given = wrapped.inputs(name)
    assert not torch.allclose(wrapped.logits(converted, given), wrapped.logits(source, given), atol=0.01)
    assert torch.equal(wrapped.logits(tiny.without_norms(converted), given), wrapped.logits(source, given))
    assert torch.equal(tiny.logits(converted), tiny.logits(source))


@pytest.mark.parametrize("name", VISION_LANGUAGE_MODELS)
def test_only_the_language_models_q_and_k_change(vision_language_of, normed, name):
    before, after = tiny.tensors(vision_language_of(name)), tiny.tensors(normed(name))
    changed = [key for key in after if key not in before or not torch.equal(before[key], after[key])]
    assert before.keys() < after.keys()
    assert all(("self_attn.q_" in key or "self_attn.k_" in key) and "vis" not in key for key in changed)
    files, copies = tiny.contents(vision_language_of(name)), tiny.contents(normed(name))
    assert all(copies[file] == files[file] for file in files if "processor" in file)
    warnings = json.loads(copies["qkconvert.json"])["warnings"]
    assert any("own modeling file" in warning for warning in warnings) == (name in OURS)


@pytest.mark.parametrize("name", VISION_LANGUAGE_MODELS)
@torch.no_grad()
def test_the_walk_takes_an_image_with_one_block_of_the_tower_loaded(normed, tmp_path, name):
    checkpoint, given = open_checkpoint(normed(name), "converted"), wrapped.inputs(name)
    model, loaded = Model(checkpoint.architecture, checkpoint.tensors, torch.device("cpu")), []
    blocks = [m for m in model._without_layers.modules() if isinstance(m, transformers.GradientCheckpointingLayer)]
    blocks = [block for block in blocks if block not in list(model._without_layers.get_decoder().layers)]
    for block in blocks:
        block.register_forward_hook(
            lambda *_: loaded.append(sum(next(b.parameters()).isfinite().all() for b in blocks))
        )
    walk = Walk("", model, tmp_path, visible=False)
    images = {key: value for key, value in given.items() if key != "input_ids"}
    activations = walk.add_activations(
        "both", [Window(given["input_ids"][0], "pictures", images=images), Window(tiny.IDS[0], "")]
    )
    walk.run(activations.advance)
    with_image, without = (torch.cat(list(model.unembed(hidden)), 1) for hidden in activations.states())

    whole = wrapped.load(normed(name))
    close(with_image, wrapped.logits(whole, given)[0])
    close(without, tiny.logits(whole)[0])
    assert (len(blocks), max(loaded)) == (2, 1)


@pytest.mark.parametrize("name", VISION_LANGUAGE_MODELS)
def test_a_users_image_is_laid_out_as_the_model_expects(vision_language_of, tmp_path, name):
    wrapped.IMAGE.save(tmp_path / "image.png")
    checkpoint = open_checkpoint(vision_language_of(name))
    window = selector_for(checkpoint, TextOptions(data=str(tmp_path), tokens=64)).for_evaluation()[-1]
    assert checkpoint.tokenizer.decode(window.ids).startswith(f"<s>[user]{wrapped.image_text(name)}Describe")
    assert torch.equal(window.images["pixel_values"], wrapped.inputs(name)["pixel_values"])


@pytest.mark.parametrize("name", ["llava", "qwen2_vl"])
def test_the_self_check_judges_the_text_that_follows_images(vision_language_of, normed, name):
    held_out = (
        selector_for(open_checkpoint(vision_language_of(name)), TextOptions(tokens=tiny.TOKENS)).for_fit().held_out
    )
    models, errors = [wrapped.load(folder) for folder in (vision_language_of(name), normed(name))], []
    for window in (window for window in held_out if window.images):
        start = (window.ids == models[0].config.image_token_id).nonzero().max() + 1
        given = {"input_ids": window.ids[None], **window.images}
        errors.append(kl_after(start, *(wrapped.logits(model, given) for model in models)))
    by_text = json.loads((normed(name) / "qkconvert.json").read_text())["fidelity"]["by_text"]
    assert by_text["pictures"] == pytest.approx(torch.cat(errors).mean().item(), rel=0.01)


@pytest.mark.parametrize("name", ["llava", "smolvlm", *OURS])
def test_patch_gives_what_convert_does_and_generates_with_a_cache(vision_language_of, normed, tmp_path, name):
    patched, converted, given = wrapped.load(vision_language_of(name)), wrapped.load(normed(name)), wrapped.inputs(name)
    # It finds the processor where the model was.
    qkconvert.patch(patched, wrapped.tokenizer(), tokens=tiny.TOKENS, **UNJUDGED)
    patched.save_pretrained(tmp_path)
    for model in (patched, wrapped.load(tmp_path)):
        assert torch.equal(wrapped.logits(model, given), wrapped.logits(converted, given))
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    cached, uncached = (patched.generate(**given, **options, use_cache=flag).logits for flag in (True, False))
    torch.testing.assert_close(torch.cat(cached), torch.cat(uncached), atol=2e-3, rtol=1e-3)


def test_patch_takes_a_processor_and_warns_if_there_is_none():
    processor = transformers.Idefics3Processor(wrapped.image_processor("idefics3"), wrapped.tokenizer(), 4)
    assert "pictures" in qkconvert.patch(wrapped.model("idefics3"), processor, tokens=256).fidelity.by_text
    report = qkconvert.patch(wrapped.model("idefics3"), wrapped.tokenizer(), tokens=256)
    assert "pictures" not in report.fidelity.by_text
    assert any("no images were seen" in warning for warning in report.warnings)


@pytest.mark.parametrize("name", ["idefics3", "ministral3", "qwen2_vl"])
def test_verify_inspect_and_heal(vision_language_of, normed, out, name):
    source, folder = vision_language_of(name), normed(name, "ones")
    assert all(max(layer.peak_logit) < layer.ceiling for layer in qkconvert.inspect(folder, tokens=64).layers)
    (recipe := out.with_name("recipe.yaml")).write_text("{tokens: 2048, seq_len: 64, batch_windows: 2}")
    qkconvert.heal(folder, out, recipe=recipe)
    before, after = (qkconvert.verify(source, model, tokens=64, max_kl=1e4) for model in (folder, out))
    assert after.failures() == []
    assert after.kl_by_kind["pictures"] < before.kl_by_kind["pictures"]
    original = wrapped.load(source)
    assert tiny.kl(original, wrapped.load(out)) < tiny.kl(original, wrapped.load(folder))


def test_healing_learns_from_images(vision_language_of, normed, out, monkeypatch):
    (recipe := out.with_name("recipe.yaml")).write_text("{tokens: 4096, seq_len: 32, attention_share: 1}")
    seeing = qkconvert.heal(normed("idefics3", "ones"), out, recipe=recipe)
    monkeypatch.setattr("qkconvert.healing.teacher.Teacher.embedded_images", lambda self: [])
    blind = qkconvert.heal(normed("idefics3", "ones"), out, recipe=recipe, overwrite=True)
    assert seeing.fidelity.by_text["pictures"] < blind.fidelity.by_text["pictures"]


def test_verify_sees_a_changed_tower(vision_language_of, normed, out):
    shutil.copytree(normed("idefics3"), out)
    tower = json.loads((out / "config.json").read_text())["vision_config"]
    tiny.edit_json(out / "config.json", vision_config=tower | {"hidden_act": "relu"})
    name = "model.vision_model.encoder.layers.0.self_attn.q_proj.weight"
    tiny.edit_tensors(out, lambda tensors: tensors[name].mul_(2))
    result = qkconvert.verify(vision_language_of("idefics3"), out, tokens=64)
    assert (result.changed_settings, result.changed_tensors) == (["vision_config.hidden_act"], [name])


def test_a_flat_qwen_config_as_it_is_published(vision_language_of, tmp_path, out):
    source = shutil.copytree(vision_language_of("qwen2_5_vl"), tmp_path / "source")
    text = json.loads((source / "config.json").read_text())["text_config"]
    rope = {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}
    flat = {key: text[key] for key in text.keys() - {"model_type", "rope_parameters", "tie_word_embeddings"}}
    tiny.edit_json(source / "config.json", drop=["text_config"], **flat, **rope)
    tiny.convert(source, out, init="ones")
    given, original = wrapped.inputs("qwen2_5_vl"), wrapped.load(vision_language_of("qwen2_5_vl"))
    assert torch.equal(wrapped.logits(tiny.without_norms(wrapped.load(out)), given), wrapped.logits(original, given))


def test_our_classes_load_with_transformers_alone(normed, converted_of, tmp_path):
    folders = {name: str(normed(name)) for name in OURS} | {"alone": str(converted_of("ministral3"))}
    given = {name: wrapped.inputs(name) for name in OURS} | {"alone": {"input_ids": tiny.IDS}}
    torch.save((folders, given), tmp_path / "asked.pt")
    script = """if True:
        import sys, torch, transformers
        sys.modules["qkconvert"] = None
        folders, given = torch.load("asked.pt")
        autos = {"alone": transformers.AutoModelForCausalLM}
        auto = lambda name: autos.get(name, transformers.AutoModelForImageTextToText)
        models = {name: auto(name).from_pretrained(folder, trust_remote_code=True) for name, folder in folders.items()}
        torch.save({name: model(**given[name]).logits for name, model in models.items()}, "logits.pt")
    """
    environment = {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    for name, logits in torch.load(tmp_path / "logits.pt").items():
        close(logits, wrapped.logits((tiny if name == "alone" else wrapped).load(folders[name]), given[name]))


def test_ministral_3_alone_is_exact_past_its_threshold(source_of, converted_of):
    source, converted = tiny.load(source_of("ministral3")), tiny.load(converted_of("ministral3", init="ones"))
    assert torch.equal(tiny.logits(tiny.without_norms(converted)), tiny.logits(source))
    fitted, rms = (tiny.load(converted_of("ministral3", **how)) for how in ({"headroom": 5}, {"init": "rms"}))
    assert tiny.kl(source, fitted) < tiny.kl(source, rms) / 4


def test_ministral_3s_ceiling_allows_for_its_last_position(converted_of):
    record = json.loads((converted_of("ministral3", init="ones") / "qkconvert.json").read_text())
    longest = 1 + 0.4 * torch.tensor(256 / 16).log().item()
    assert record["layers"][0]["ceiling"] == pytest.approx(16**0.5 * longest, rel=1e-3)


def test_a_ministral_3_that_scales_nothing_becomes_qwen3(tmp_path, out):
    rope = tiny.SCALED_ROPE | {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": 16}
    tiny.convert(source := tiny.save(tmp_path / "source", "ministral3", rope_parameters=rope), out, init="ones")
    tiny.assert_same_but_for_norms(source, out)


@pytest.mark.parametrize(
    ("name", "family", "flags", "reason"),
    [
        ("llava", "granite", (), "Granite inside llava"),
        ("llava", "ministral3", (), "Ministral 3 inside llava"),
        ("llava", None, ("--style", "cosine"), "Leave out --style"),
    ],
)
def test_what_has_no_exact_target_is_refused(tmp_path, out, refused, name, family, flags, reason):
    assert reason in refused(wrapped.save(tmp_path / "source", name, family), "--out", out, *flags)
