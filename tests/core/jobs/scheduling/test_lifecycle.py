import pytest

from megatune_core.db.tables import Job
from megatune_core.errors import InvalidRequestError
from megatune_core.jobs.scheduling import lifecycle
from megatune_core.jobs.scheduling.lifecycle import Status


@pytest.mark.parametrize("final", [Status.SUCCEEDED, Status.CANCELLED])
def test_nothing_follows_success_or_cancellation(final):
    for status in Status:
        with pytest.raises(InvalidRequestError, match=f"is {final}"):
            lifecycle.move(None, Job(id="j", kind="job", status=final), status, "")
