"""`torchrun -m shardline.train [overrides]`"""

from .process import run_as_rank

if __name__ == "__main__":
    run_as_rank("shardline.train.rank")
