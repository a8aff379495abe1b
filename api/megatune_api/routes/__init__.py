"""One module for each resource."""

from . import (
    chat,
    checkpoints,
    evaluations,
    exports,
    files,
    graders,
    jobs,
    links,
    models,
    progress,
    system,
    uploads,
    webhooks,
)

NEEDING_A_KEY = (
    jobs,
    progress,
    checkpoints,
    evaluations,
    exports,
    files,
    uploads,
    links,
    graders,
    models,
    chat,
    webhooks,
    system,
)
