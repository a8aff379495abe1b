"""One module for each resource."""

from . import chat, checkpoints, files, graders, jobs, links, models, progress, system, uploads, webhooks

NEEDING_A_KEY = (jobs, progress, checkpoints, files, uploads, links, graders, models, chat, webhooks, system)
