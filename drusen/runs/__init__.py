"""A run of `train` or `evaluate`: its command line, config, objects, directory and processes."""
