"""An app as a worker sees it, with all that it includes."""

import inspect
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from headrace.model.errors import ConfigError
from headrace.model.flows import LABEL, FlowVersion
from headrace.model.notices import warn_once
from headrace.model.runs import Head
from headrace.sdk.app import App, WorkflowDefinition, definition_of, workflow_name
from headrace.sdk.failures import FailedRun
from headrace.sdk.loading import resources_of
from headrace.sdk.signatures import Signature
from headrace.sdk.step_limits import check_agreement
from headrace.sdk.steps import OwnResources, StepDefinition


class Catalog:
    """Making one resolves every type hint, so that faults show at start-up."""

    def __init__(self, app: App) -> None:
        self.app = app
        self._apps = apps = app._with_included()
        self.lifespan = self._every_lifespan if any(each.lifespan for each in list(apps)[1:]) else app.lifespan
        self.steps = tuple(step for each in apps for step in each._steps)
        self.hooks = tuple(hook for each in apps for hook in each._hooks)
        self.versions = app._all_workflows()
        self.newest = {name: versions[max(versions)] for name, versions in self.versions.items()}
        self.grouped = {name for name, each in self.newest.items() if each.debounce or each.batch}
        self.offered_steps = _by_name([step for each in apps for step in each._offered_steps])
        # The flows that runs have lately needed, each with its document's size; see `engine/replay/flows.py`.
        self.flows: dict[tuple[FlowVersion, int], tuple[WorkflowDefinition, int]] = {}
        self.flow_bytes = 0
        self._root_handler = self._handler(app.on_failure)
        self._handlers: dict[WorkflowDefinition, str | None] = {}
        for each, outer in apps.items():
            usual = next((a.on_failure for a in (each, *outer) if a.on_failure is not None), None)
            for versions in each._workflows.values():
                self._handlers |= {one: self._handler(one.on_failure or usual) for one in versions.values()}
        for step in self.steps:
            step.prepare()
        for definition in self._handlers:
            _ = definition.shape if definition.is_entity else definition.item
            _check_decorators(definition)
        _note_namesakes(self.steps)
        check_agreement(app._limits())

    def known_name(self, workflow: str) -> str:
        """The name, or "unknown" if the app has no such workflow: messages must not make new labels or keys."""
        return workflow if workflow in self.newest else "unknown"

    def label_of(self, head: Head) -> str:
        return self.known_name(head.workflow) if head.flow is None else LABEL

    def has_code_for(self, head: Head) -> bool:
        return head.flow is not None or head.workflow in self.newest

    def version_for(self, head: Head) -> int | None:
        """The version that a new run begins on."""
        return head.flow or (self.newest[head.workflow].version if head.workflow in self.newest else None)

    def find(self, name: str, version: int | None) -> WorkflowDefinition | None:
        """Look up that version of a workflow, or with None its newest."""
        return self.newest.get(name) if version is None else self.versions.get(name, {}).get(version)

    def on_failure(self, definition: WorkflowDefinition | None) -> str | None:
        """The workflow to start when a run of this one fails, or of one that the app does not have."""
        return self._root_handler if definition is None else self._handlers[definition]

    def _handler(self, given: object) -> str | None:
        if given is None:
            return None
        try:
            name = workflow_name(given)
        except TypeError as error:
            raise ConfigError(f"on_failure: {error}") from None
        if name not in self.newest or self.newest[name].is_entity:
            raise ConfigError(f"on_failure names {name}, which is not one of the app's workflows")
        if name in self.grouped:
            raise ConfigError(f"on_failure names {name}, which has debounce= or batch=; reports of failures skip those")
        for each in self.versions[name].values():
            each.signature = Signature(each.code, 1, f"workflow {name}", FailedRun)
        return name

    @asynccontextmanager
    async def _every_lifespan(self) -> AsyncIterator[OwnResources]:
        """An app with no lifespan shares that of the app which includes it."""
        async with AsyncExitStack() as stack:
            found: dict[Any, Any] = {}
            for app, outer in self._apps.items():
                has_own = app.lifespan is not None or not outer
                found[app] = await stack.enter_async_context(resources_of(app.lifespan)) if has_own else found[outer[0]]
            yield OwnResources(found)


def _by_name(offered: list[StepDefinition]) -> dict[str, StepDefinition]:
    steps: dict[str, StepDefinition] = {}
    for step in offered:
        if steps.setdefault(step.name, step) is not step:
            raise ConfigError(f"two steps are offered as {step.name}; give one a name= of its own")
    return steps


def _check_decorators(definition: WorkflowDefinition) -> None:
    code = definition.code
    exported = getattr(sys.modules.get(code.__module__), code.__name__, code)
    if exported is not code and inspect.isfunction(code) and definition_of(exported) is definition:
        warn_once(f"A decorator above @app.workflow on {definition.name} is never run; put it below @app.workflow")


def _note_namesakes(steps: tuple[StepDefinition, ...]) -> None:
    origins: dict[str, set[str]] = defaultdict(set)
    for step in steps:
        origins[step.name].add(step.origin)
    for step in steps:
        if len(shared := origins[step.name]) > 1:
            step.namesakes.update(shared)
            warn_once(
                f"The steps {' and '.join(sorted(shared))} are both named {step.name}, so they share their metrics "
                "and look alike in timelines. Give one a name= of its own, in a new version of its workflows"
            )
