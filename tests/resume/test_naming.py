"""The groups that are planned for the converted model, against those that the same script builds for it."""

import json

import optimizers
import pytest
import resuming
import tiny
import tiny_vision_language
import torch
import transformers
from torch.optim import SGD, AdamW

import qkconvert
from qkconvert.checkpoint.config import resolve
from qkconvert.families.architecture import Architecture
from qkconvert.families.translation import converted_fields
from qkconvert.resume.groups import regroup
from qkconvert.resume.names_file import WRITE_NAMES
from qkconvert.resume.naming import NameSearch
from qkconvert.resume.param_mapping import ParamMapping


def mapping_of(config, bias=False):
    source = Architecture(config)
    return ParamMapping(source, resolve(converted_fields(source, config.to_dict(), "qwen3", bias)))


def groups(*tests):
    """A script that puts each parameter in the first group whose test it passes, or else freezes it."""

    def script(model):
        found = [[] for _ in tests]
        for name, p in model.named_parameters():
            next((group for group, test in zip(found, tests, strict=True) if test(name, p)), []).append(name)
        return found

    return script


def by_trainer(trains=lambda name: True):
    def script(model):
        decayed = transformers.Trainer.get_decay_parameter_names(None, model)
        return groups(lambda n, _: trains(n) and n in decayed, lambda n, _: trains(n))(model)

    return script


def like_modded_nanogpt(model):
    muon, vectors = groups(lambda n, p: "layers" in n and p.ndim > 1, lambda _, p: p.ndim == 1)(model)
    return [muon, [*vectors, "lm_head.weight", "model.embed_tokens.weight"]]


def search(script, mapping, folder=None, has_shapes=True):
    """Returns the naming that is found, and whether it gives the groups that the script will build."""
    old = script(mapping.source_architecture.skeleton)
    slots = [[frozenset([tuple(mapping.source[name])] if has_shapes else []) for name in names] for names in old]
    settings = [{"weight_decay": 0.0 if index else 0.1} for index in range(len(old))]
    naming = NameSearch(slots, settings, mapping, folder).run()
    if naming is None:
        return None, False
    planned, built = regroup(naming.groups, settings, mapping), script(mapping.target_architecture.skeleton)
    return naming, with_ends_alike(planned) == with_ends_alike(built)


def with_ends_alike(names):
    """The embedding and the head have one shape and never change, so they may be taken for each other."""
    return str(names).replace("lm_head", "model.embed_tokens")


SCRIPTS = {
    "one group": groups(lambda *_: True),
    "the Trainer's": by_trainer(),
    "BERT's": groups(lambda name, _: "bias" not in name, lambda *_: True),
    "slower embeddings": groups(
        lambda name, p: "layers" in name and p.ndim > 1, lambda _, p: p.ndim > 1, lambda *_: True
    ),
    "Muon with Adam": like_modded_nanogpt,
    "sorted": lambda model: list(map(sorted, by_trainer()(model))),
    "frozen norms": by_trainer(lambda name: "norm" not in name),
    "frozen embedding": by_trainer(lambda name: "embed" not in name),
    "frozen attention": by_trainer(lambda name: "self_attn" not in name),
    "only attention": by_trainer(lambda name: "self_attn" in name),
    "upper layers first": groups(
        lambda name, _: name.startswith(("model.layers.2", "model.norm", "lm_head")), lambda *_: True
    ),
}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize(("family", "bias"), [("llama", True), ("qwen2", False), ("mixtral", False)])
def test_shapes_decide(script, family, bias):
    config = tiny.config(family, num_hidden_layers=3, hidden_size=64, num_key_value_heads=4, tie_word_embeddings=False)
    naming, is_right = search(SCRIPTS[script], mapping_of(config, bias))
    assert is_right
    assert not naming.doubtful


def test_a_fused_projection_is_split_in_its_place():
    assert search(by_trainer(), mapping_of(tiny.config("phi3")))[1]


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
@pytest.mark.parametrize("trains", [lambda name: True, lambda name: "visual.blocks" not in name])
def test_a_vision_tower(family, trains):
    naming, is_right = search(by_trainer(trains), mapping_of(tiny_vision_language.model(family).config))
    assert is_right
    assert not naming.doubtful


def test_the_trainers_arguments_decide_where_no_state_has_a_shape(tmp_path):
    """The Trainer decays this tower's norms, so a split into matrices and vectors doesn't fit."""
    mapping = mapping_of(tiny_vision_language.model("qwen2_5_vl").config)
    assert not search(by_trainer(), mapping, tmp_path, has_shapes=False)[1]
    torch.save(transformers.TrainingArguments(tmp_path, weight_decay=0.1), tmp_path / "training_args.bin")
    assert search(by_trainer(), mapping, tmp_path, has_shapes=False)[1]


def test_it_doubts_only_what_could_be_q_or_k():
    mapping = mapping_of(tiny.config(num_hidden_layers=3))
    naming, _ = search(by_trainer(lambda name: "layers.1." not in name), mapping)
    assert sorted(name.split(".")[-2] for name in naming.doubtful) == ["k_proj", "k_proj", "q_proj", "q_proj"]
    naming, _ = search(groups(lambda name, _: "q_proj" in name or "v_proj" in name), mapping)
    assert len(naming.doubtful) == 3  # v has the shape of k


def with_a_frozen_layer(model, kind=AdamW):
    model.model.layers[0].requires_grad_(False)
    return kind(optimizers.usual(model), lr=1e-3)


def saved_run(folder, script):
    model = tiny.model()
    optimizer = script(model)
    getattr(optimizer, "train", lambda: None)()
    resuming.step(model, optimizer)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    return model, optimizer


def loaded_states(out, script):
    model = tiny.load(out)
    optimizer = script(model)
    optimizer.load_state_dict(torch.load(out / "optimizer.pt"))
    return optimizers.states(model, optimizer)


def test_the_printed_line_writes_the_names_that_settle_it(cli, refused, tmp_path, out, monkeypatch):
    model, optimizer = saved_run(tmp_path / "run", with_a_frozen_layer)
    command = (tmp_path / "run", "--out", out, "--tokens", tiny.TOKENS)
    line = WRITE_NAMES[WRITE_NAMES.index("open(") :]
    assert line in " ".join(refused(*command).split())
    monkeypatch.chdir(tmp_path)
    exec(line, {"model": model, "optimizer": optimizer})
    assert cli(*command, "--param-names", "names.txt")[0] == 0
    resuming.assert_carried(optimizers.states(model, optimizer), loaded_states(out, with_a_frozen_layer))


def test_without_names_all_but_q_and_k_is_kept(tmp_path, out):
    before = optimizers.states(*saved_run(tmp_path / "run", with_a_frozen_layer))
    [lost] = tiny.convert(tmp_path / "run", out, allow_state_loss=True).resume.lost
    assert len(lost.parameters) == 2
    kept = {name: state for name, state in before.items() if "q_proj" not in name and "k_proj" not in name}
    torch.testing.assert_close(loaded_states(out, with_a_frozen_layer), kept, rtol=0, atol=0)


def test_a_state_that_cannot_restart_is_never_dropped_in_part(tmp_path, out):
    """Schedule-free counts its steps in the group, so a second moment that starts at zero would cause a spike."""
    kind = pytest.importorskip("schedulefree").AdamWScheduleFree
    saved_run(tmp_path / "run", lambda model: with_a_frozen_layer(model, kind))
    with pytest.raises(qkconvert.InputError, match=r"more than one naming.*convert the model alone"):
        tiny.convert(tmp_path / "run", out, dry_run=True)


def test_an_order_that_nothing_explains_keeps_the_groups(tmp_path, out):
    def script(model):
        return SGD([group | {"params": group["params"][::-1]} for group in optimizers.usual(model)], 0.1, momentum=0.9)

    before = optimizers.states(*saved_run(tmp_path / "run", script))
    tiny.convert(tmp_path / "run", out, allow_state_loss=True)
    after = loaded_states(out, script)
    assert "model.layers.0.mlp.up_proj.weight" in after
    torch.testing.assert_close(after, {name: before[name] for name in after}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda names: names[1:], "has 20 names, but the run trains 21"),
        (lambda names: names[::-1], "another shape"),
        (lambda names: ["model.layers.9.mlp.up_proj.weight", *names[1:]], "which the model doesn't have"),
        (lambda names: [names[-1], *names[1:]], "twice"),
    ],
)
def test_a_wrong_list_of_names_is_refused(tmp_path, out, spoil, cause):
    model, _ = saved_run(tmp_path / "run", lambda model: AdamW(model.parameters()))
    (tmp_path / "names.json").write_text(json.dumps(spoil(list(dict(model.named_parameters())))))
    with pytest.raises(qkconvert.InputError, match=cause):
        tiny.convert(tmp_path / "run", out, param_names=tmp_path / "names.json", dry_run=True)


def test_wrapped_names_and_a_value_head_are_kept(tmp_path, out):
    head = torch.nn.Parameter(torch.ones(3))

    def script(model):
        named = [(f"module.{n}".replace(".self_attn", "._orig_mod.self_attn"), p) for n, p in model.named_parameters()]
        head.grad = torch.ones(3)
        return AdamW([("v_head.weight", head), *named], weight_decay=0)

    _, optimizer = saved_run(tmp_path / "run", script)
    tiny.convert(tmp_path / "run", out)
    saved = torch.load(out / "optimizer.pt")
    assert saved["param_groups"][0]["param_names"] == script(tiny.load(out)).param_groups[0]["param_names"]
    torch.testing.assert_close(saved["state"][0], optimizer.state[head], rtol=0, atol=0)
