"""The code that calls wgpu: adapters, device tensors and submissions."""
