"""Run a stage: python train.py stage=classifier head=branching"""

from branchfit.cli.train import main

if __name__ == "__main__":
    main()
