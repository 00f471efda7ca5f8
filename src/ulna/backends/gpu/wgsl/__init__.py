"""The vocabulary that kernels are written in. No other package spells out WGSL types."""
