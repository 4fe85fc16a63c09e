"""Our features timed beside their peers. Run each as `python -m benchmarks.NAME`."""
