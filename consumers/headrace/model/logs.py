"""Headrace's logs. They go through `logging`, and by default to stderr: JSON for machines, text for a terminal."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from headrace.model.text import visible, visible_lines

if TYPE_CHECKING:
    from headrace.model.settings import Settings

# A record's attributes: the event as it was logged, and whether the default format leaves its exception out.
_EVENT, _PRIVATE = "_event", "_private"
_TAKEN = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


def _to_logging(logger: WrappedLogger, method: str, event: EventDict) -> Any:
    """Make a `logging` call of an event, so that any format shows its fields and any handler can read them."""
    exc_info, private = event.pop("exc_info", None), event.pop(_PRIVATE, False)
    fields = {name: value for name, value in event.items() if name != "event"}
    text = "".join(f" {name}={visible(str(value))}" for name, value in fields.items())
    extra = {name: value for name, value in fields.items() if name not in _TAKEN} | {_EVENT: event, _PRIVATE: private}
    return (str(event.get("event")).replace("%", "%%") + "%s", text), {"exc_info": exc_info, "extra": extra}


def _through_logging() -> Any:
    # The logger is fetched late, since an app's `dictConfig` disables those that exist.
    return structlog.BoundLogger(logging.getLogger("headrace"), [_to_logging], {})


class _Log:
    def __getattr__(self, level: str) -> Any:
        return getattr(structlog.get_logger() if structlog.is_configured() else _through_logging(), level)


# An app that has set up structlog gets the events there.
log: Any = _Log()


def report_failure(event: str, error: BaseException, /, **fields: object) -> None:
    """Log an error with its exception, for tools such as Sentry. Its text may quote a payload, so is not printed."""
    sentry = sys.modules.get("sentry_sdk")
    # Showing the exception runs its own code, which may raise anything.
    with suppress(BaseException):
        last_event = getattr(sentry, "last_event_id", None)
        before = last_event and last_event()
        exc_info = (type(error), error, error.__traceback__)
        _through_logging().error(event, exc_info=exc_info, **{_PRIVATE: True}, **fields)
        # From version 3 on, Sentry makes no event of a logged error unless it is told to.
        if sentry and last_event and last_event() == before:
            sentry.capture_exception(exc_info, extras=fields)


def configure_logging(settings: "Settings") -> None:
    """Route structlog, `logging` and warnings through one handler. Calling it again replaces that handler."""
    root = logging.getLogger()
    root.handlers = [*_apps_handlers(), _handler(settings)]
    root.setLevel(_level(settings))
    _configure_structlog(settings)
    _configure_libraries(settings)


@contextmanager
def leaving_logging_to_app(settings: "Settings", *, at_import: bool) -> Iterator[None]:
    """Let the app's code find logging not yet set up. Afterwards, the default fills in for what it has left so."""
    root, last_resort = logging.getLogger(), logging.lastResort
    root.handlers, logging.lastResort = _apps_handlers(), _handler(settings)
    if at_import:
        root.setLevel(logging.WARNING)
        structlog.reset_defaults()
    try:
        yield
    finally:
        if not root.handlers:
            root.addHandler(logging.lastResort)
            if at_import and root.level == logging.WARNING:
                root.setLevel(_level(settings))
        elif "log_level" in settings.model_fields_set:
            logging.getLogger("headrace").setLevel(_level(settings))
        logging.lastResort = last_resort
        if not structlog.is_configured():
            _configure_structlog(settings)
        _configure_libraries(settings)


def _level(settings: "Settings") -> int:
    return logging.getLevelNamesMapping()[settings.log_level.upper()]


def _apps_handlers() -> list[logging.Handler]:
    return [each for each in logging.getLogger().handlers if not isinstance(each, _StderrHandler)]


def _configure_structlog(settings: "Settings") -> None:
    structlog.configure(
        processors=[structlog.contextvars.merge_contextvars, _to_logging],
        wrapper_class=structlog.make_filtering_bound_logger(_level(settings)),
        logger_factory=lambda *name: logging.getLogger(name[0] if name else "headrace"),
        cache_logger_on_first_use=False,
    )


def _configure_libraries(settings: "Settings") -> None:
    logging.captureWarnings(True)
    # At debug level the driver logs whole commands, payloads included.
    logging.getLogger("pymongo").setLevel(max(_level(settings), logging.WARNING))


def _handler(settings: "Settings") -> logging.Handler:
    terminal = sys.stderr.isatty()
    console = settings.log_format == "console" or (settings.log_format == "auto" and terminal)
    rendering: list[Processor] = [structlog.processors.JSONRenderer(default=str)]
    if console:
        plain = structlog.dev.plain_traceback
        rendering = [
            _escape,
            structlog.dev.ConsoleRenderer(colors=terminal, exception_formatter=plain, sort_keys=False),
        ]
    handler = _StderrHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                _from_record,
                structlog.contextvars.merge_contextvars,
                structlog.processors.add_log_level,
                structlog.processors.TimeStamper(fmt="%H:%M:%S" if console else "iso", utc=not console),
                # Plain tracebacks: the rich ones print local variables, which hold payloads.
                structlog.processors.format_exc_info,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, *rendering],
        )
    )
    return handler


def _from_record(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    given = vars(event["_record"])
    if given.get(_PRIVATE):
        event.pop("exc_info", None)
    extra = {name: value for name, value in given.items() if name not in _TAKEN and not name.startswith("_")}
    return {**extra, **event, **given.get(_EVENT, {"logger": given["name"]})}


class _StderrHandler(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr.closed:  # A step has closed it, which leaves its descriptor open.
            sys.stderr = os.fdopen(2, "w", buffering=1, closefd=False)
        self.stream = sys.stderr  # A live display replaces stderr while it runs.
        super().emit(record)


def _escape(logger: WrappedLogger, method: str, event: EventDict) -> EventDict:
    for key, value in event.items():
        if key == "exception":  # Indented, so that no line of an error's message can pass for a log line.
            event[key] = "    " + visible_lines(str(value)).replace("\n", "\n    ")
        elif value is not None and not isinstance(value, int | float):
            event[key] = visible(str(value))
    return event
