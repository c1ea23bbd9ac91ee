"""How an `http` step fails. No message holds a secret."""

from headrace.model.errors import Fatal, HeadraceError, RetryAfter


class HttpError(HeadraceError):
    """Another attempt may do better."""


class HttpRefused(HttpError, Fatal):
    """Another attempt would end the same."""


class HttpBusy(HttpError, RetryAfter):
    """The server has said when to come back."""

    def __init__(self, message: str, seconds: float) -> None:
        super().__init__(seconds)
        self.args = (message,)
