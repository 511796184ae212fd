"""`breakpoint()` in a body: pdb runs beside the body, and its prompt is in the client."""
