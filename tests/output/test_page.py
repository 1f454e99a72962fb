"""The page that `inspect` writes."""

import json
import math
import re
from itertools import pairwise

import qkconvert


def test_each_cell_has_the_shade_that_its_color_bar_gives_its_value(source_of, tmp_path):
    qkconvert.inspect(source_of(), tmp_path / "page.html", tokens=64)
    maps = [svg for svg in (tmp_path / "page.html").read_text().split("<svg") if "by layer and head" in svg]
    assert len(maps) == 2
    for svg in maps:
        bar = svg.partition('class="color-bar"')[2].partition("</g>")[0]
        labels = [float(label) for label in re.findall(r">([\d.]+)</text>", bar)]  # at shades of 0, 1/4, ... 1
        cells = re.findall(r'opacity="([\d.]+)"><title>layer \d+, head \d+: ([\d.]+)<', svg)
        assert (len(labels), len(cells)) == (5, 8)
        for shade, value in cells:
            low, high = sorted(list(pairwise(labels))[int(4 * float(shade))])
            assert 0.98 * low <= float(value) <= 1.02 * high


def test_a_long_run_has_its_step_read_from_a_large_log(source_of, source):
    log = [{"loss": math.nan, "note": "x" * 999}] * 70_000  # over 64 MB
    (source / "trainer_state.json").write_text(json.dumps({"global_step": 7, "log_history": log}))
    assert qkconvert.inspect([source_of(), source], tokens=64).history[1].step == 7
