"""The backend "perseus" of torch.distributed."""

BACKEND = "perseus"
