"""Train a model. `python train.py --help` shows the options."""

from truestep.app.cli import train_main

if __name__ == "__main__":
    train_main()
