"""The same jobs as users write them for other runners. Each module is a program: `python -m MODULE TASK`."""
