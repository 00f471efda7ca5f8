"""All that touches wgpu: adapters, device tensors and submissions."""
