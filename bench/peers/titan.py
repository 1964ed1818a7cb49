"""Drives the `Trainer` of the installed torchtitan, on ready tokens instead of its tokenising loader."""

from importlib.metadata import version

from .loop import main

if version("torchtitan").startswith("0.2."):
    from .titan_0_2 import build
else:
    from .titan_0_5 import build

if __name__ == "__main__":
    main(build)
