"""Watermarking a LeRobot policy's folder, from its tensors and without a graph of its network.

The key, the ledger, the commitment and the test are those of `ownership.marks`, which defines the
terms. `marking.py` and `tracing.py` are the entry points.
"""
