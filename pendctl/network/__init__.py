"""Multilayer networks: structure, scaling, initialisation, kernels and the file format."""
