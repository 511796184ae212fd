"""What moves a collective's data: shared memory, sockets and NCCL."""
