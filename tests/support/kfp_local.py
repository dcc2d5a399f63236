"""Run a study's compiled pipeline with KFP's own local runner: `python kfp_local.py FILE`."""

import sys

from kfp import components, local
from kfp.local.subprocess_task_handler import SubprocessTaskHandler

if __name__ == "__main__":
    # The stock runner refuses container components, although it can run their commands.
    SubprocessTaskHandler.validate_not_container_component = lambda *arguments: None
    local.init(local.SubprocessRunner(use_venv=False), raise_on_error=True)
    components.load_component_from_file(sys.argv[1])()
