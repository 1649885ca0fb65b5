"""`aiter.logger`, which AITER's users print through. The facade itself writes nothing to it."""

import logging
import os

_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")

logger = logging.getLogger("aiter")


def _configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("[aiter] %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False
    level = os.environ.get("AITER_LOG_LEVEL", "INFO")
    logger.setLevel(level.upper() if level.upper() in _LEVELS else "INFO")
    if level.upper() not in _LEVELS:
        logger.warning("AITER_LOG_LEVEL is %r, expected one of %s; using INFO", level, ", ".join(_LEVELS))


if not logger.handlers:  # The program, or a real AITER beside the facade, may have set it up.
    _configure()
