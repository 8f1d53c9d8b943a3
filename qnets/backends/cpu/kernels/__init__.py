"""Vector code in Numba, shared by the engine and by the layers' fast path. It knows neither torch nor graphs."""
