"""`torchrun -m shardline.train [overrides]`"""

from ..conf.entry import run_command
from .rank import run_rank

if __name__ == "__main__":
    run_command(run_rank)
