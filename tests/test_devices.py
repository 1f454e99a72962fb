"""Every verb on a real GPU, against the CPU. Without one, only a caller's global state is tested."""

import accelerate
import pytest
import tiny
import torch

import qkconvert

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
