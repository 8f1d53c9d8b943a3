"""The CPU: kernels in Numba, and the modules that hand them tensors."""
