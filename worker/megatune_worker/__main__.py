"""`python -m megatune_worker [DEVICE]`"""

import sys

from megatune_core.errors import ServiceError
from megatune_worker.app import run

try:
    run(*sys.argv[1:2])
except ServiceError as error:
    sys.exit(str(error))
