"""The code that runs a job. Each module has all that is known of one framework."""
