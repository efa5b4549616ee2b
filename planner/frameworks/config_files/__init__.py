"""DeepSpeed and Accelerate configs, read as options of training."""
