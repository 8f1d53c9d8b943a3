"""Packed models on an NVIDIA GPU: Triton kernels where Triton can run, and torch operations for all else."""
