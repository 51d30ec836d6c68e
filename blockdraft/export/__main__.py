"""The child process behind `runtime.models`: settings come as JSON, and a refusal goes to standard output."""

import json
import logging
import signal
import sys

from blockdraft.errors import BlockdraftError
from blockdraft.export import export_bundle

request = json.loads(sys.argv[1])
logger = logging.getLogger("blockdraft")
logger.setLevel(request.pop("log_level"))
logger.addHandler(logging.StreamHandler())
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    export_bundle(**request)
except BlockdraftError as error:
    print(error)
    sys.exit(1)
except KeyboardInterrupt:
    sys.exit(130)
