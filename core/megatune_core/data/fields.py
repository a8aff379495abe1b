"""Lists the fields of a stored file, from its first bytes where those are enough."""

from megatune_core.db.tables import File
from megatune_core.jobs.checks import validation
from megatune_core.jobs.fetcher import Fetcher
from megatune_core.processes import work
from megatune_core.processes.forks import Requester
from megatune_core.service import Service
from megatune_core.storage.scratch import write_file
from megatune_engine.data.formats.head import HEAD_BYTES
from megatune_engine.data.layouts.field_list import FieldList
from megatune_engine.spec import DataFile, Method


def of_file(service: Service, requester: Requester, file_id: str, method: Method) -> FieldList:
    file = service.db.find(File, requester.project, file_id)
    validation.require_usable(file, "file_id")
    requester = requester.also(lambda: service.db.find(File, file.project, file_id))  # it may be deleted
    with service.scratch() as folder:
        if file.bytes > HEAD_BYTES:
            head = DataFile(folder / "head", file.filename, file.encoding)
            write_file(head.path, service.storage.read(file.key, 0, HEAD_BYTES), HEAD_BYTES, "this request")
            if found := service.forks.call(work.HEAD_FIELDS, requester, head, method):
                return found
        whole = Fetcher(service, folder, requester.check).file(file_id)
        return service.forks.call(work.FILE_FIELDS, requester, whole, method)
