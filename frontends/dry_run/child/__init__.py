"""What runs in the script's own process, on the mock. Only these modules import torch."""
