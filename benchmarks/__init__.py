"""The measurements behind the manual's tables. `python -m benchmarks` lists them."""
