"""The parts of benchmark_baselines.py.

Each implementation (`ours`, `stock`, `torchvision`) is a module with `prepare_export`,
`prepare_serving` and `prepare_training`, which take a `Job` and return a `Workload`. The TensorFlow
ones import inside those functions, so that a process's time and memory cover only what it needs.
"""
