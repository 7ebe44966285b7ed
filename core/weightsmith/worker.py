"""The process of a detached job: `python -m weightsmith.worker JOB_FOLDER OPTIONS_JSON`."""

import json
import sys
from pathlib import Path

from .jobs import Job, work
from .sources.hub.access import HubAccess

if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    asked = {key: options.pop(key) for key in ("overwrite", "formats", "save_recipe")}
    sys.exit(work(Job(Path(sys.argv[1])), access=HubAccess(**options), **asked).exit_code)
