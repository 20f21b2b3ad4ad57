"""Creates the environment that NEMO_LIKE_ALIGNER_PYTRITON_PYTHON names, so that a container needs no network."""

import os
from pathlib import Path

from nemo_like_aligner.serving.environment import PYTHON_VARIABLE, create_environment

create_environment(Path(os.environ[PYTHON_VARIABLE]).parents[1])
