"""Input: splitting batches among replicas, and pipelines on their hosts."""
