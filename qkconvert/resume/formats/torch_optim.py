"""A torch optimizer's `state_dict`, saved by torch.save or by torch.distributed.checkpoint, as FSDP does."""

from pathlib import Path
from typing import Any

from ...checkpoint.pickles import read_pickle
from ...checkpoint.sharded import read_sharded
from ...checkpoint.training_state import CannotCarry, OptimizerState, TrainingState
from ...errors import InputError
from ..storage import write_pickle, write_sharded


class TorchSave:
    """A file such as optimizer.pt."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._had_names = False

    def read(self) -> TrainingState:
        saved = self._load_or_explain()
        try:
            optimizer = OptimizerState.of(saved)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CannotCarry(f"{self.path.name} is not the state of a torch optimizer") from error
        self._had_names = any(group.names is not None for group in optimizer.groups)
        return TrainingState([optimizer])

    def write(self, state: TrainingState, folder: Path) -> None:
        [optimizer] = state.optimizers
        self._save(optimizer.state_dict(with_names=self._had_names), folder / self.path.name)

    def _load(self) -> Any:
        return read_pickle(self.path)

    def _save(self, state_dict: dict[str, Any], path: Path) -> None:
        write_pickle(state_dict, path)

    def _load_or_explain(self) -> Any:
        try:
            return self._load()
        except InputError as error:
            raise CannotCarry(error.cause.rstrip("."), error.remedy) from error


class FsdpSharded(TorchSave):
    """A folder such as optimizer_0."""

    def _load(self) -> Any:
        return read_sharded(self.path).get("optimizer")

    def _save(self, state_dict: dict[str, Any], path: Path) -> None:
        write_sharded({"optimizer": state_dict}, path)
