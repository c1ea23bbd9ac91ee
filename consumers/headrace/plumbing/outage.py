"""One log line when a service stops answering and one when it is back, however many connections notice."""

import threading
import time

from headrace.model.logs import log


class Outage:
    """Whether one service is down. It is safe to share between threads."""

    def __init__(self, began_event: str, ended_event: str) -> None:
        self._began_event = began_event
        self._ended_event = ended_event
        self._lock = threading.Lock()
        self._since: float | None = None
        self._retrying = 0
        self._reported: set[tuple[str, str]] = set()
        self._why = ""
        self._needs_a_person = False

    @property
    def begun(self) -> bool:
        return self._since is not None

    def begin(self, **fields: object) -> None:
        """Log the outage with these fields, unless it has begun already."""
        with self._lock:
            self._note(fields.get("cause"), fields.get("remedy"), needs_a_person=False)
            if self._since is None:
                self._since = time.monotonic()
                log.warning(self._began_event, **fields)

    def report(self, event: str, cause: str, remedy: str, **fields: object) -> None:
        """Log an error that waiting will not mend: each cause once in an outage, even one that began otherwise."""
        with self._lock:
            self._note(cause, remedy, needs_a_person=True)
            if self._since is None:
                self._since = time.monotonic()
            if (event, cause) not in self._reported:
                self._reported.add((event, cause))
                log.error(event, cause=cause, remedy=remedy, **fields)

    def why_stuck(self, patience_seconds: float) -> str | None:
        """Why requests are being retried, if that was reported as an error or has lasted this long."""
        with self._lock:
            if self._since is None or not self._retrying:
                return None
            return self._why if self._needs_a_person or time.monotonic() - self._since >= patience_seconds else None

    def end(self) -> bool:
        """Log the recovery, unless there is no outage or a request is still being retried. Says whether it did."""
        with self._lock:
            if self._since is None or self._retrying:
                return False
            log.info(self._ended_event, after_seconds=round(time.monotonic() - self._since, 1))
            self._since = None
            self._reported.clear()
            return True

    def retry_started(self) -> None:
        """Keep the outage open until `retry_stopped`: a service may answer reads while it still fails writes."""
        with self._lock:
            self._retrying += 1

    def retry_stopped(self) -> None:
        with self._lock:
            self._retrying -= 1

    def _note(self, cause: object, remedy: object, *, needs_a_person: bool) -> None:
        self._why = ". ".join(str(part) for part in (cause, remedy) if part)
        self._needs_a_person = needs_a_person
