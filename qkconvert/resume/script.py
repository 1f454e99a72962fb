"""The lines of a training script that must change for the converted model."""

import json

from ..families.architecture import Architecture
from ..results.resumption import SavedBy


def script_lines(source: Architecture, target: Architecture, out: str, saved_by: SavedBy, resumes: bool) -> list[str]:
    path = json.dumps(out, ensure_ascii=False)
    own_code = ", trust_remote_code=True" * (target.style != "qwen3")
    old_layer, new_layer = (type(a.layers_of(a.skeleton)[0]).__name__ for a in (source, target))
    lines = [f"model = {target.task.auto_class}.from_pretrained({path}{own_code})"]
    if old_layer != new_layer:
        lines += [
            f"# Not {source.class_name}, which would drop the norms.",
            f"# Under FSDP, wrap {new_layer} in place of {old_layer}.",
        ]
    if saved_by == "trainer":
        resume = f"resume_from_checkpoint={path}" * resumes
        return [*lines, "trainer.add_callback(qkconvert.LogitWatch())", f"trainer.train({resume})"]
    if resumes:
        lines.append(
            f"accelerator.load_state({path})" if saved_by == "accelerate" else f"# Load the state from {path}."
        )
    return [
        *lines,
        "watch = qkconvert.LogitWatch().start(model, optimizer)  # then watch.step(step, batch) in the loop",
    ]
