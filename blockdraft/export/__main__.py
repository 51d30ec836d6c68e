"""The child process of `runtime.bundles`: settings come as JSON, and a refusal goes to standard output."""

import json
import logging
import signal
import sys

from blockdraft.errors import BlockdraftError, OptionError
from blockdraft.export import export_bundle

request = json.loads(sys.argv[1])
logger = logging.getLogger("blockdraft")
logger.setLevel(request.pop("log_level"))
logger.addHandler(logging.StreamHandler())
signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    export_bundle(**request)
except BlockdraftError as error:
    print(error.message if isinstance(error, OptionError) else error)
    sys.exit(1)
except KeyboardInterrupt:
    sys.exit(130)
