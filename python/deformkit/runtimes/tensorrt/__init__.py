"""TensorRT: the plugin, the builder and the runner. Importing a module here raises MachineError without it."""
