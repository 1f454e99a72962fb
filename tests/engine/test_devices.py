"""Every verb on a real GPU, against the CPU. Without one, only a caller's global state is tested."""

import accelerate
import pytest
import tiny
import torch

import qkconvert
from qkconvert.devices import plain_torch

GPU = torch.accelerator.current_accelerator(check_available=True)
needs_gpu = pytest.mark.skipif(GPU is None, reason="needs a GPU")
RECIPE = {"recipe": "cpu-quick", "tokens": 2048}


@needs_gpu
@pytest.mark.parametrize("family", tiny.ALL_FAMILIES)
def test_convert_and_verify_agree_with_the_cpu(source_of, converted_of, out, family):
    tiny.convert(source_of(family), out, device=GPU)
    source, expected = tiny.load(source_of(family)), tiny.load(converted_of(family, device="cpu"))
    assert tiny.kl(source, tiny.load(out)) < 1.3 * tiny.kl(source, expected)  # rounding may tip the fit's choices
    on_cpu, on_gpu = (qkconvert.verify(source_of(family), out, tokens=256, device=device) for device in ("cpu", GPU))
    assert on_gpu.kl == pytest.approx(on_cpu.kl, rel=0.02, abs=1e-5)


@needs_gpu
def test_inspect_agrees_with_the_cpu(source_of):
    on_cpu, on_gpu = (qkconvert.inspect(source_of("ministral"), tokens=256, device=d) for d in ("cpu", GPU))
    assert on_gpu.layers[1].peak_logit == pytest.approx(on_cpu.layers[1].peak_logit, rel=1e-3)


@needs_gpu
def test_patch_and_heal_leave_the_callers_device_and_its_generator_alone(converted_of, out):
    model, folder, generator = tiny.model().to(GPU), converted_of(init="rms"), torch.get_device_module(GPU)
    state = generator.get_rng_state()
    with torch.device(GPU):
        assert qkconvert.patch(model, tiny.tokenizer(), tokens=256, max_logit="auto").passed
        report = qkconvert.heal(folder, out, device=GPU, **RECIPE)
    assert {parameter.device.type for parameter in model.parameters()} == {GPU.type}
    assert report.kl < report.healing[0].kl_before
    assert torch.equal(generator.get_rng_state(), state)


def test_a_default_device_does_not_reach_the_work(source_of, converted_of, out):
    source, expected = source_of(), converted_of(device="cpu")
    with torch.device("meta"):
        tiny.convert(source, out, device="cpu")
    assert (out / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()


def test_heal_leaves_a_callers_accelerator_and_random_state_alone(converted_of, out):
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    mine, folder = (
        accelerate.Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4),
        converted_of(),
    )
    state = torch.get_rng_state()
    try:
        qkconvert.heal(folder, out, device="cpu", **RECIPE)
        assert (mine.mixed_precision, mine.gradient_accumulation_steps) == ("bf16", 4)
        assert torch.equal(torch.get_rng_state(), state)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.state.GradientState._reset_state()


@pytest.mark.parametrize(
    "setting", ["MIXED_PRECISION=bf16", pytest.param("DYNAMO_BACKEND=eager", marks=pytest.mark.slow)]
)
def test_accelerates_config_does_not_change_healing(converted_of, tmp_path, monkeypatch, setting):
    arguments = {"device": "cpu", "recipe": "cpu-quick", "tokens": 1024}
    plain = qkconvert.heal(converted_of(init="rms"), tmp_path / "plain", **arguments)
    monkeypatch.setenv(*f"ACCELERATE_{setting}".split("="))
    qkconvert.heal(converted_of(init="rms"), tmp_path / "configured", **arguments)
    assert plain.kl < plain.healing[0].kl_before
    assert tiny.contents(tmp_path / "configured") == tiny.contents(tmp_path / "plain")


def test_no_autocast_inside_or_outside_keeps_a_stale_weight():
    layer, ones = torch.nn.Linear(2, 1, bias=False), torch.ones(2)
    with torch.autocast("cpu", torch.bfloat16):
        layer(ones)
        with plain_torch(torch.device("cpu")):
            assert layer(ones).dtype == torch.float32
            for value in (1, 2):
                layer.weight.data.fill_(value)
                with torch.autocast("cpu", torch.bfloat16):
                    assert layer(ones) == 2 * value
        assert (layer(ones).dtype, layer(ones).item()) == (torch.bfloat16, 4)


def matmul_precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@pytest.mark.parametrize(
    "turn_on",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_inside_and_comes_back(turn_on):
    tiny.needs("torch", "2.9", "there is one setting, which test_compat.py covers")
    try:
        turn_on()
        callers = matmul_precisions()
        with plain_torch(torch.device("cpu")):
            assert matmul_precisions() == ("ieee", "ieee")
            assert not torch.backends.cuda.matmul.allow_tf32
        assert matmul_precisions() == callers
        assert callers[0] == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
            backend.fp32_precision = "none"
