"""What a staged run is doing, so that a later run can tell whether to carry on from it."""

from typing import Any

from .. import __version__
from ..fit import FIT_VERSION
from ..results.base import Result

FORMAT_VERSION = 2  # version 1 kept only a digest
RECIPE_KEYS = "recipe's keys"
# A job from before the fit had a version ran with these, and left them out because they were its defaults.
_UNVERSIONED_OPTIONS = {"bias": False, "max_logit": "none"}


class JobRecord(Result):
    format_version: int = FORMAT_VERSION
    release: str = __version__
    fit_version: int | None = FIT_VERSION
    heals: bool  # healing takes hours and saves its own text and recipe, so it outlives an upgrade
    models: dict[str, Any]
    asked: dict[str, Any]  # what the user gave, without any default
    resolved: dict[str, Any]  # what this release made of that

    @classmethod
    def stored(cls, content: dict[str, Any]) -> "JobRecord":
        """The job in a job.json, which may not say which fit made it."""
        return cls.model_validate({"fit_version": None} | content)

    def differences_from(self, saved: "JobRecord") -> list[str]:
        """What keeps this job from using the saved one's progress, such as `--tokens (was 512, now left out)`."""
        if self.heals != saved.heals or self.models.keys() != saved.models.keys():
            return [f"the command (was {saved._command}, now {self._command})"]
        is_same_code = (self.release, self.fit_version) == (saved.release, saved.fit_version)
        if not is_same_code and not self.heals:
            return ["qkconvert's version" if self.release != saved.release else "the fit's version"]

        now = JobRecord.model_validate_json(self.model_dump_json())  # as it would be stored
        models = [f"the {key}" for key in _differing_keys(saved.models, now.models)]
        if is_same_code and now.resolved == saved.resolved:  # however it was spelled
            return models
        asked = now._asked_otherwise_than(saved)
        if is_same_code and not asked:
            asked = [f"the {key}" for key in _differing_keys(saved.resolved, now.resolved)]
        return models + asked

    def _asked_otherwise_than(self, saved: "JobRecord") -> list[str]:
        before, now = saved._flags(), self._flags()
        if saved.fit_version is None:
            for key, value in _UNVERSIONED_OPTIONS.items():
                if key not in before and now.get(key) == value:
                    before[key] = value
        flags = [_change(f"--{key.replace('_', '-')}", before, now, key) for key in _differing_keys(before, now)]
        if flags:
            return flags

        now = self.asked.get(RECIPE_KEYS, {})
        as_run = now | saved.resolved.get("recipe", {})
        before = saved.asked.get(RECIPE_KEYS, {key: as_run[key] for key in now})
        return [_change(f"the recipe's {key}", before, now, key) for key in _differing_keys(before, now)]

    def _flags(self) -> dict[str, Any]:
        flags = dict(self.asked.get("options", {}))
        for key, value in self.asked.items():
            if key not in ("options", RECIPE_KEYS) and value is not None:
                flags[key] = value
        return flags

    @property
    def _command(self) -> str:
        if "teacher" in self.models:
            return "`heal`"
        if "normed model" in self.models:
            return "`revert`"
        return "`convert --heal`" if self.heals else "`convert`"


def _differing_keys(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [key for key in before | now if before.get(key) != now.get(key)]


def _change(name: str, before: dict[str, Any], now: dict[str, Any], key: str) -> str:
    return f"{name} (was {before.get(key, 'left out')}, now {now.get(key, 'left out')})"
