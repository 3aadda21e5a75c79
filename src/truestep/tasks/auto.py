"""The task that follows from the data."""

from typing import Any

from truestep.data.spec import Data, DataSpec
from truestep.errors import UsageError
from truestep.task import Task
from truestep.tasks.classification import ClassificationConfig, MultilabelConfig
from truestep.tasks.language_model import LanguageModelConfig
from truestep.tasks.regression import RegressionConfig
from truestep.tasks.task_config import TaskConfig

NATURAL_TASKS: dict[str, type[TaskConfig]] = {
    "classification": ClassificationConfig,
    "multilabel": MultilabelConfig,
    "regression": RegressionConfig,
    "language_model": LanguageModelConfig,
}


class AutoTaskConfig(ClassificationConfig, RegressionConfig):
    def settings(self, data: Data) -> dict[str, Any]:
        task, changed = data.spec.task, self.model_dump(exclude={"name"}, exclude_defaults=True)
        if unknown := changed.keys() - NATURAL_TASKS[task].model_fields.keys():
            key = min(unknown)
            raise UsageError(f"task.{key} has no meaning here: the data makes this a {task} task.")
        return NATURAL_TASKS[task](name=task, **changed).settings(data)

    def build(self, spec: DataSpec, settings: dict[str, Any]) -> Task:
        return NATURAL_TASKS[spec.task](name=spec.task).build(spec, settings)
