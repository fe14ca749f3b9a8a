"""TorchScript files and `torch.export` programs, read without running their code."""
