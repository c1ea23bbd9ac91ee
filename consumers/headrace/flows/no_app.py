"""An app with no code, for a worker that runs only flows, and for the processes that evaluate their expressions."""

from headrace.sdk.app import App

SPEC = f"{__name__}:app"
app = App()
