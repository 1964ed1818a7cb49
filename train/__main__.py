"""`torchrun -m shardline.train [overrides]`"""

import os

from .process import die_with_parent

if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()  # before the imports, which take seconds

    from ..conf.entry import lazily, run_command

    run_command(lazily("shardline.train.rank"))
