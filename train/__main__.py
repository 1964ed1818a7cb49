"""`torchrun -m shardline.train [overrides]`"""

from ..conf.entry import lazily, run_command

if __name__ == "__main__":
    run_command(lazily("shardline.train.rank"))
