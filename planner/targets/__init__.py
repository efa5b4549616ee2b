"""Where a model runs: runtimes with their rules, and devices with their memory."""
