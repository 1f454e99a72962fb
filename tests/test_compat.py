"""The range of library versions: what is declared, and what differs within it."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import resuming
import tiny
import torch
import transformers

import qkconvert
from qkconvert import compat

ROOT = tiny.ROOT
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def normal(name):
    return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")


def imported_by(*files):
    """The distributions that these files import."""
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    modules = [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    roots = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"qkconvert", "benchmarks"}
    known = packages_distributions()
    return {normal(known[root][0]) for root in roots}


def test_the_requirements_are_what_is_imported():
    declared = set(map(normal, PROJECT["dependencies"])) - {"protobuf"}  # sentencepiece imports it
    assert imported_by(*(ROOT / "qkconvert").rglob("*.py")) == declared | {"pillow"}  # the extra for images
    assert imported_by(*(ROOT / f"benchmarks/{name}.py" for name in ("gpu", "common", "cost/phases"))) <= declared


def test_a_text_model_needs_no_package_that_only_the_extras_bring(source, out):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["PIL", "torchvision", "deepspeed", "bitsandbytes", "trl", "matplotlib"]))
import qkconvert
[getattr(qkconvert, name) for name in qkconvert.__all__]
assert qkconvert.convert({str(source)!r}, {str(out)!r}, tokens={tiny.TOKENS}).passed
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_activation_checkpointing_is_seen():
    model = tiny.model()
    assert not compat.recomputes_activations(model)
    model.gradient_checkpointing_enable()
    assert compat.recomputes_activations(model)


def test_tf32_is_set_aside_and_put_back():
    torch.set_float32_matmul_precision("high")
    try:
        with compat.full_precision_matmuls():
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_checkpoint_keeps_its_runs_version_and_a_plain_model_gets_ours(tmp_path, source):
    resuming.trainer(tiny.model(), tmp_path / "run", max_steps=3).train()
    for folder in (tmp_path / "run/checkpoint-3", source):
        tiny.edit_json(folder / "config.json", transformers_version="4.55.2")
    rescued = qkconvert.rescue(tmp_path / "run", tmp_path / "new", tokens=tiny.TOKENS)
    tiny.convert(source, tmp_path / "plain")
    folders = (Path(rescued.out), Path(rescued.model), tmp_path / "plain")
    versions = [json.loads((folder / "config.json").read_text())["transformers_version"] for folder in folders]
    assert versions == ["4.55.2", "4.55.2", transformers.__version__]


WITHOUT_MINISTRAL3 = """
import sys, pytest, transformers, qkconvert
sys.modules["transformers.models.ministral3.modeling_ministral3"] = None
del transformers.CONFIG_MAPPING._mapping["ministral3"]

*refused, granite, out = sys.argv[1:]
for folder in refused:
    with pytest.raises(qkconvert.InputError, match="classes of Ministral 3.* Upgrade transformers"):
        qkconvert.inspect(folder)
qkconvert.convert(granite, out, init="ones", tokens=64)
"""


def test_a_family_that_transformers_lacks_is_refused_by_name_and_costs_no_other(source_of, converted_of, out):
    folders = source_of("ministral3"), converted_of("ministral3"), source_of("granite")
    subprocess.run([sys.executable, "-c", WITHOUT_MINISTRAL3, *folders, out], check=True, cwd=ROOT)
    assert type(tiny.load(out)).__name__ == "QKNormGraniteForCausalLM"


def test_a_target_that_transformers_lacks_is_refused_by_name(tmp_path, out, refused, monkeypatch):
    source = tiny.save(tmp_path / "source", mlp_bias=True)
    monkeypatch.delitem(transformers.CONFIG_MAPPING._mapping, "hy_v3", raising=False)
    assert "classes of HYV3" in refused(source, "--out", out)


@pytest.mark.skipif("OTHER_PYTHON" not in os.environ, reason="needs a second environment, which .ci/run names")
@pytest.mark.parametrize("order", [1, -1], ids=["from-here", "to-here"])
def test_what_one_version_writes_another_loads_and_resumes(tmp_path, order):
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    for python, job in zip([sys.executable, os.environ["OTHER_PYTHON"]][::order], ("write", "read"), strict=True):
        subprocess.run([python, tiny.SUPPORT / "across_versions.py", job, tmp_path], check=True, env=environment)
