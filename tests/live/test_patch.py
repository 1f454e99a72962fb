import json

import accelerate
import peft
import pytest
import tiny
import torch
import transformers
from tiny import ALL_FAMILIES, STYLES

import qkconvert
from qkconvert import InputError
from qkconvert.engine.selfcheck import SelfCheck
from qkconvert.live import swapping


def patch(model, **options):
    return qkconvert.patch(model, tiny.tokenizer(), **{"tokens": tiny.TOKENS, "max_kl": 1} | options)


def state(model):
    parameters = [(name, id(p), p.requires_grad, p.tolist()) for name, p in model.named_parameters()]
    return parameters, [(type(m), m.training, sorted(vars(m))) for m in model.modules()], model.config.to_dict()


@pytest.mark.parametrize(
    ("family", "style"), [*((f, "qwen3") for f in ALL_FAMILIES), *(("mixtral", s) for s in STYLES[1:])]
)
def test_patch_gives_what_convert_does(source_of, converted_of, tmp_path, family, style):
    model, expected = tiny.load(source_of(family)), tiny.load(converted_of(family, style))
    record = json.loads((converted_of(family, style) / "qkconvert.json").read_text())
    limit = record["max_kl"] if record["passed"] else 1  # convert keeps what fails its check, and patch doesn't
    tokenizer = transformers.AutoTokenizer.from_pretrained(source_of(family))
    report = qkconvert.patch(model, tokenizer, style=style, tokens=tiny.TOKENS, max_kl=limit)
    assert isinstance(report, qkconvert.Report)
    assert torch.equal(tiny.logits(model), tiny.logits(expected))
    model.save_pretrained(tmp_path)
    reloaded = tiny.load(tmp_path)
    assert type(reloaded) is type(expected)
    assert torch.equal(tiny.logits(reloaded), tiny.logits(expected))
    assert reloaded.config.qk_norm_ballast == expected.config.qk_norm_ballast


@pytest.mark.parametrize("style", ["qwen3", "per-head"])
def test_a_patched_model_compiles(style):
    tiny.needs("torch", "2.9", "no stock Qwen3 compiles as one graph")
    model = tiny.model("llama")
    patch(model, style=style)
    torch.compiler.reset()
    assert torch.equal(tiny.logits(torch.compile(model, backend="eager", fullgraph=True)), tiny.logits(model))


def test_dtype_mode_flags_and_parameters_are_kept():
    model = tiny.model("qwen2", torch.bfloat16, attention_dropout=0.5, tie_word_embeddings=True).train()
    model.model.layers[0].requires_grad_(False).eval()
    before = {name: (id(p), p.requires_grad) for name, p in model.named_parameters()}
    random_state = torch.get_rng_state()
    patch(model)
    assert before.items() <= {name: (id(p), p.requires_grad) for name, p in model.named_parameters()}.items()
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    norms = [layer.self_attn.q_norm for layer in model.model.layers]
    assert [(norm.training, norm.weight.requires_grad) for norm in norms] == [(False, False), (True, True)]
    assert model.model.layers[1].self_attn.o_proj.bias is None  # some servers would drop it
    assert model.training
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_scripts_precision_settings_do_not_reach_the_fit(source_of, converted_of):
    model = tiny.load(source_of())
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            patch(model)
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load(converted_of())))


def test_the_norms_run_under_a_device_map(source_of, converted_of):
    model = tiny.load(source_of())
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head"], "cpu")
    accelerate.dispatch_model(model, places, force_hooks=True)
    assert hasattr(model.model.layers[0].self_attn, "_hf_hook")
    patch(model)
    assert torch.equal(tiny.logits(model), tiny.logits(tiny.load(converted_of())))
    assert hasattr(model.model.layers[0].self_attn, "_hf_hook")


@pytest.mark.parametrize("where", [(SelfCheck, "finish"), (swapping, "_prove_norms_run")])
@pytest.mark.parametrize("family", ["qwen2", "mixtral", "qwen2_moe", "phi3"])
def test_an_interrupted_patch_leaves_the_model_as_it_was(source_of, monkeypatch, family, where):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    model = tiny.load(source_of(family))
    logits, before = tiny.logits(model), state(model)
    monkeypatch.setattr(*where, interrupt)
    with pytest.raises(KeyboardInterrupt):
        patch(model)
    assert state(model) == before
    assert torch.equal(tiny.logits(model), logits)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_users_kernels_are_kept_but_never_run(source_of, converted_of, family):
    model = tiny.load(source_of(family))
    model.config._attn_implementation = "flash_attention_2"  # which needs a GPU and 16 bits
    model.config._experts_implementation = "sonicmoe"
    patch(model)
    assert (model.config._attn_implementation, model.config._experts_implementation) == (
        "flash_attention_2",
        "sonicmoe",
    )
    expected = tiny.load(converted_of(family))
    assert torch.equal(model.model.layers[1].self_attn.q_norm.weight, expected.model.layers[1].self_attn.q_norm.weight)


def test_a_fit_that_fails_its_check_raises_and_is_not_installed():
    model = tiny.model()
    optimizer = torch.optim.AdamW(model.parameters())
    before, members = state(model), list(map(id, optimizer.param_groups[0]["params"]))
    with pytest.raises(qkconvert.CheckFailed, match="The model is left unchanged") as failed:
        patch(model, optimizer=optimizer, max_kl=0)
    assert (failed.value.report.passed, failed.value.report.kl > 0) == (False, True)
    assert state(model) == before
    assert list(map(id, optimizer.param_groups[0]["params"])) == members


def already_patched(model):
    patch(model)
    return model


def quantized(model):
    model.config.quantization_config = {"quant_method": "bitsandbytes"}
    return model


def with_another_forward(model):
    attention = model.model.layers[0].self_attn
    attention.forward = attention.forward  # as kernel libraries do: bound to the old class
    return model


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (already_patched, "already has QK-norm"),
        (quantized, "quantized"),
        (accelerate.cpu_offload, "offloaded"),
        (lambda model: peft.get_peft_model(model, peft.LoraConfig()), "merge_and_unload"),
        (lambda model: transformers.LlamaForQuestionAnswering(model.config), "not a stock language model"),
        (torch.nn.DataParallel, "plain model"),
        (with_another_forward, "norms would not run"),
    ],
)
def test_refusals(spoil, message):
    model = spoil(tiny.model())
    with pytest.raises(InputError, match=message):
        patch(model)
