"""LogitWatch's figures, against logits that are caught on their way into an eager softmax, one document at a time."""

import copy
import itertools
import math

import peft
import pytest
import tiny
import torch
import transformers
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import qkconvert
from qkconvert.watch.masks import visibility

COMMAND = "qkconvert rescue RUN --out NEW_RUN"
LONG = torch.randint(2, 250, (1, 200), generator=torch.Generator().manual_seed(0))  # more than one chunk
DOCUMENTS = [LONG[0, :150], tiny.IDS[0, :5], tiny.IDS[1, :40]]


class SoftmaxInputs(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.softmax and args[0].ndim == 4:
            self.seen.append(args[0].double().flatten(0, 2))
        return function(*args, **kwargs or {})


@torch.no_grad()
def true_logits(model, documents, **inputs):
    """For each attention layer, every query's visible logits."""
    model, by_document = copy.deepcopy(model).eval(), []
    model.set_attn_implementation("eager")
    for ids in documents:
        with SoftmaxInputs() as mode:
            model(input_ids=ids[None], **inputs)
        by_document.append(mode.seen)
    return [[row[row > -1e30] for logits in layer for row in logits] for layer in zip(*by_document, strict=True)]


def true_peaks(model, documents, **inputs):
    return [torch.cat(rows).abs().max().item() for rows in true_logits(model, documents, **inputs)]


def watching(model, every=1):
    return qkconvert.LogitWatch(every).start(model, torch.optim.SGD(model.parameters()))


def by_layer(figures):
    return [value for key, value in figures.items() if "_layer_" in key]


def assert_true(model, batch, documents, reference=None):
    figures, layers = watching(model).step(1, batch), true_logits(reference or model, documents)
    assert by_layer(figures) == pytest.approx([torch.cat(rows).abs().max().item() for rows in layers], rel=1e-4)
    assert figures["attention/max_logit"] == max(by_layer(figures))
    widest = max((row.max() - row.min()).item() for rows in layers for row in rows)
    assert figures["attention/max_centred_logit"] == pytest.approx(widest / 2, rel=1e-4)


def padded(side):
    def pad(rows, value):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side=side)

    mask = pad([torch.ones_like(ids) for ids in DOCUMENTS], 0)
    return {"input_ids": pad(DOCUMENTS, 263), "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp_min(0)}


def packed(**options):
    collate = transformers.DataCollatorWithFlattening(**options)
    return collate([{"input_ids": ids.tolist()} for ids in DOCUMENTS]) | {"use_cache": False}


def plain(family, **overrides):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        tiny.config(family, pad_token_id=None, **overrides), **tiny.KERNELS
    ).eval()


def flash_stand_in(module, q, k, v, mask, scaling, sliding_window=None, position_ids=None, **options):
    """Takes flash attention's arguments, and attends to one document at a time."""
    if mask is not None:
        documents = [(row, real.nonzero()[:, 0]) for row, real in enumerate(mask)]
    else:
        starts = [*(position_ids[0] == 0).nonzero()[:, 0].tolist(), q.shape[2]]
        documents = [(0, torch.arange(*ends)) for ends in itertools.pairwise(starts)]
    out = torch.zeros_like(q)
    for row, tokens in documents:
        sees = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril().triu(1 - (sliding_window or 999))
        parts = (part[row, :, tokens] for part in (q, k, v))
        out[row, :, tokens] = torch.nn.functional.scaled_dot_product_attention(*parts, sees, enable_gqa=True)
    return out.transpose(1, 2), None


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_families(family):
    assert_true(tiny.model(family), tiny.IDS, tiny.IDS)


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_our_own_classes_with_norms_added(converted_of, kernel):
    assert_true(tiny.load(converted_of("ministral3"), attn_implementation=kernel), tiny.IDS, tiny.IDS)


@pytest.mark.parametrize("style", tiny.STYLES)
def test_converted_styles(converted_of, style):
    assert_true(tiny.load(converted_of(style=style)), {"input_ids": tiny.IDS, "labels": tiny.IDS}, tiny.IDS)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("granite", {"attention_multiplier": 0.7}),
        ("gemma2", {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 1, "attn_implementation": "eager"}),
        ("gpt_neox", {"head_dim": 8}),
    ],
)
def test_other_decoders(family, overrides):
    assert_true(plain(family, **overrides), tiny.IDS, tiny.IDS)


def test_layers_without_softmax_attention_are_left_out():
    sizes = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "linear_num_value_heads": 2}
    model = plain("qwen3_next", layer_types=["linear_attention", "full_attention"], linear_num_key_heads=2, **sizes)
    figures = watching(model).step(1, tiny.IDS)
    assert by_layer(figures) == [figures["attention/max_logit_layer_1"]] == pytest.approx(true_peaks(model, tiny.IDS))


def test_a_vision_tower_is_left_out():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny.config(), image_token_index=263)
    model = transformers.LlavaForConditionalGeneration(config)
    model.model.vision_tower.requires_grad_(False)
    for name, parameter in model.model.vision_tower.named_parameters():
        parameter *= 1e4 if "q_proj" in name else 1
    ids, pixels = torch.cat([torch.full((4,), 263), tiny.IDS[0]]), torch.randn(1, 3, 8, 8)
    tower, *layers = true_peaks(model, [ids], pixel_values=pixels)
    assert tower > max(layers)
    figures = watching(model).step(1, {"input_ids": ids[None], "pixel_values": pixels})
    assert by_layer(figures) == pytest.approx(layers, rel=1e-4)


def test_adapters_count(converted_of):
    lora = peft.LoraConfig(init_lora_weights=False, target_modules=["q_proj", "k_proj"], modules_to_save=["q_norm"])
    model = peft.get_peft_model(tiny.load(converted_of()), lora)
    assert_true(model, {"input_ids": tiny.IDS}, tiny.IDS, reference=copy.deepcopy(model).merge_and_unload())


def test_a_wrapper_of_the_users_own_keeps_its_arguments():
    class Wrapper(torch.nn.Module):
        def forward(self, text, labels):
            return self.inner(text, labels=labels).loss

    model = Wrapper()
    model.inner = tiny.model()
    assert_true(model, {"text": tiny.IDS, "labels": tiny.IDS}, tiny.IDS, reference=model.inner)


@pytest.mark.parametrize("kernel", ["sdpa", "eager", "flash_attention_2"])
@pytest.mark.parametrize(
    "batch",
    [padded("left"), padded("right"), packed(), packed(return_flash_attn_kwargs=True)],
    ids=["left", "right", "packed", "lengths"],
)
def test_padding_packing_and_windows(monkeypatch, kernel, batch):
    reference = plain("ministral")
    with torch.no_grad():  # the padding would have the largest logits
        reference.model.embed_tokens.weight[:, 0] = 0
        reference.model.embed_tokens.weight[263, 0] = 9
        reference.model.layers[0].self_attn.q_proj.weight[:, 0] *= 50
    model = copy.deepcopy(reference)
    monkeypatch.setattr(ALL_ATTENTION_FUNCTIONS, "_local_mapping", {"flash_attention_2": flash_stand_in})
    model.config._attn_implementation = kernel
    assert_true(model, batch, DOCUMENTS, reference)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_packed_documents_see_each_other_only_if_they_do_in_training(checkpointing):
    model, batch = plain("llama").train(), packed()
    del batch["use_cache"]  # with a cache, transformers ignores the packing
    reference = copy.deepcopy(model)
    if checkpointing:
        model.gradient_checkpointing_enable()
        assert_true(model, batch, DOCUMENTS, reference)
    else:
        peaks = true_peaks(reference, batch["input_ids"], position_ids=batch["position_ids"])
        assert by_layer(watching(model).step(1, batch)) == pytest.approx(peaks, rel=1e-4)


def test_a_fault_is_told_once_and_leaves_the_model_as_it_was(capsys):
    model = tiny.model().train()
    watch, logits = watching(model), tiny.logits(model)
    for step in (1, 2):
        assert watch.step(step, {"input_ids": tiny.IDS + 1000}) == {}
    assert capsys.readouterr().err.count("failed to measure the attention logits, and training goes on") == 1
    assert all(module.training for module in model.modules())
    assert model.model.layers[0].self_attn.config is model.config
    assert torch.equal(tiny.logits(model), logits)
    assert watch.step(3, tiny.IDS)


def test_another_model_is_not_listened_to_meanwhile():
    model, other = tiny.model(), tiny.model()
    lookups = []
    model.model.layers[1].register_forward_hook(
        lambda *_: lookups.append(ALL_ATTENTION_FUNCTIONS.get_interface(other.config._attn_implementation, None))
    )
    assert watching(model).step(1, tiny.IDS)
    assert lookups == [transformers.integrations.sdpa_attention.sdpa_attention_forward]


def test_flex_masks_and_flash_windows_of_two_sides():
    """Both kernels need an accelerator or a slow build, so only their masks are tried."""
    attention, q = tiny.model().model.layers[0].self_attn, torch.zeros(1, 4, 9, 16)
    attention.config._attn_implementation = "flash_attention_2"
    flex = create_block_mask(lambda row, head, query, key: (key <= query) & (query - key < 3), 1, 1, 9, 9, "cpu")
    for mask, options in ((flex, {}), (None, {"sliding_window": (2, 0)})):
        rows = visibility(attention, q, q, mask, options)(slice(4, 8))
        assert torch.equal(rows[0, 0], torch.ones(9, 9, dtype=torch.bool).tril().triu(-2)[4:8])


def test_long_sequences_are_taken_in_chunks():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    tiny.needs("torch", "2.9", "the run's own attention holds the whole matrix on a CPU")
    watch, ids = watching(tiny.model()), LONG.repeat(1, 10)
    with Largest() as largest:
        assert watch.step(1, ids)
    assert ids.numel() * 128 < largest.size < ids.numel() ** 2 / 3


def test_the_head_is_not_run():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda *_: pytest.fail("The head ran."))
    assert watching(model).step(1, tiny.IDS)


def test_only_every_nth_step_has_figures():
    watch = watching(tiny.model(), every=3)
    assert [step for step in range(1, 8) if watch.step(step, tiny.IDS)] == [3, 6]


def test_an_explosion_is_told_once(capsys):
    model = plain("llama")
    watch = watching(model)
    assert watch.step(1, tiny.IDS)["attention/max_logit"] < 65
    assert not capsys.readouterr().err
    model.model.layers[1].self_attn.q_proj.weight.data[:16] *= 100
    peak = max(watch.step(step, tiny.IDS)["attention/max_logit"] for step in (2, 3))
    said = capsys.readouterr().err
    assert said.count(COMMAND) == 1
    assert f"step 2, layer 1 reaches {peak:,.0f}" in said


def test_logits_that_overflow_have_exploded(capsys):
    model = plain("llama")
    model.model.layers[0].self_attn.k_proj.weight.data[0, 0] = math.nan
    assert watching(model).step(1, tiny.IDS)["attention/max_logit"] == math.inf
    assert COMMAND in capsys.readouterr().err


def test_a_constant_offset_is_logged_but_is_no_explosion(capsys):
    model = plain("qwen2")
    attention = model.model.layers[0].self_attn
    attention.q_proj.bias.data[7::16], attention.k_proj.bias.data[7::16] = 45, 320  # in the slowest RoPE pair
    assert_true(model, tiny.IDS, tiny.IDS)
    with torch.autocast("cpu", torch.bfloat16):
        assert watching(model).step(1, tiny.IDS)["attention/max_logit"] > 3500
    assert not capsys.readouterr().err


def test_autocast_keeps_its_gradients():
    model = plain("llama")
    with torch.autocast("cpu", torch.bfloat16):
        watching(model).step(1, tiny.IDS)
        model(tiny.IDS, labels=tiny.IDS).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_attention_that_cannot_be_seen_is_told_once(capsys):
    watch = watching(transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=264, n_layer=1)))
    assert watch.step(1, tiny.IDS) == watch.step(2, tiny.IDS) == {}
    assert capsys.readouterr().err.count("saw no attention in BloomForCausalLM") == 1


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda: qkconvert.LogitWatch(every=0), "whole number"),
        (lambda: qkconvert.LogitWatch(every=0.1), "whole number"),
        (lambda: qkconvert.LogitWatch(rescue="yes"), "True or False"),
        (lambda: qkconvert.LogitWatch().step(1, tiny.IDS), r"start\(model, optimizer\)"),
        (lambda: watching(torch.nn.Linear(2, 2)), "no transformers model"),
    ],
)
def test_misuse(misuse, remedy):
    with pytest.raises(qkconvert.InputError, match=remedy):
        misuse()
