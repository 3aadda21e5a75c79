"""Train a model. `python train.py --help` shows the options."""

import sys

from truestep.commands.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
