"""Pickles functions and values, with their tensors and handles kept apart."""
