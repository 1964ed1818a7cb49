"""`torchrun -m shardline.train [overrides]`"""

from .process import die_with_launcher

if __name__ == "__main__":
    die_with_launcher()  # before the imports, which take seconds

    from ..conf.entry import lazily, run_command

    run_command(lazily("shardline.train.rank"))
