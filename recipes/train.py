"""Trains a recipe under Accelerate:

accelerate launch recipes/train.py --config recipes/lab.yaml [--any_field value]
"""

import sys

from swe2_trl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
