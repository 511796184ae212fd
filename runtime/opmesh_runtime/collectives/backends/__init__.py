"""What moves a collective's data: shared memory, Gloo and NCCL."""
