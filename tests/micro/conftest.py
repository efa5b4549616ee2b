from importlib.util import find_spec

# TFLite Micro's Python package is built only for Linux on x86-64.
collect_ignore_glob = [] if find_spec("tflite_micro") else ["test_*.py"]
