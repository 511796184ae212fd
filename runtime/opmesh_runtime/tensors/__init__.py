"""Tensors as bytes and as messages, the memory that holds them, and what ops say of them."""
