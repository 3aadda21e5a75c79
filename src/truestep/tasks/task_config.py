"""The base class of the options of `task`."""

from typing import Any

from truestep.data.spec import Data, DataRequest, DataSpec
from truestep.errors import UsageError
from truestep.task import IGNORE_INDEX, Task
from truestep.utils.options import Option


class TaskConfig(Option):
    def data_request(self, stored: DataSpec | None = None) -> DataRequest:
        """Say what this task needs of the data source."""
        return DataRequest(self.name, getattr(self, "ignore_index", IGNORE_INDEX), stored)

    def settings(self, data: Data) -> dict[str, Any]:
        """Return the task's arguments. Checkpoints keep them, since some follow from the data."""
        if self.name != data.spec.task:
            raise UsageError(f"task={self.name} doesn't suit this data. Leave task out.")
        return self.model_dump(exclude={"name"})

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        raise NotImplementedError
