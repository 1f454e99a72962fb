"""What users have stored with a release opens whole in this one. tests/stored/README.md describes the samples."""

import json
from pathlib import Path

import pytest
import tiny

import qkconvert

V1 = Path(__file__).parent / "stored" / "v1"


@pytest.mark.parametrize("name", ["converted", "per-head", "healed"])
def test_a_stored_folder_verifies_and_heals(out, name):
    recorded = json.loads((V1 / name / "qkconvert.json").read_text())
    verification = qkconvert.verify(V1 / "source", V1 / name, tokens=256)
    assert verification.passed
    assert [x.ceiling for x in verification.layers] == pytest.approx([x["ceiling"] for x in recorded["layers"]])

    report = qkconvert.heal(V1 / name, out, teacher=V1 / "source", recipe=V1 / "recipe.yaml")
    assert len(report.healing) == len(recorded["healing"]) + 1
    assert tiny.kl(tiny.load(V1 / "source"), tiny.load(out)) < 0.05
