"""Warnings about an app's code or settings, which are worth saying once."""

import logging
from functools import lru_cache


@lru_cache(maxsize=4096)
def warn_once(message: str, logger: str = "headrace") -> None:
    logging.getLogger(logger).warning("%s", message)
