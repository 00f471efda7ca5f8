"""The WGSL builder, in which kernels are written: functions, scalars and memory accesses."""
