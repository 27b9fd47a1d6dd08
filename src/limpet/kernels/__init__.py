"""The few ops that the network is written in: plain PyTorch definitions and fused CPU kernels."""
